"""`gesso import` on ai-toolkit's files. The expected values follow from its meanings and defaults."""

import json
import time

import pytest
from importing import Imported, flat, own

from tools.page import Server
from tools.programs import ROOT

FOLDER = ROOT / "tests/foreign/ai-toolkit"
FLUX = {"model.arch": "flux", "train.noise_scheduler": "flowmatch"}
SDXL = {"model.arch": "sdxl", "train.noise_scheduler": "ddpm"}
KLEIN = FLUX | {"model.arch": "flux2_klein_4b"}
ONLY, IGNORE = "network.network_kwargs.only_if_contains", "network.network_kwargs.ignore_if_contains"


def job(settings, kind="extension"):
    """The least that ai-toolkit runs, with these dotted keys. Those under `dataset` go into its one dataset."""
    process = {"type": "sd_trainer", "training_folder": "output", "network": {}, "dataset": {"folder_path": "photos"}}
    for key, value in ({"model.name_or_path": "some/model"} | FLUX | settings).items():
        *tables, name = key.split(".")
        table = process
        for inner in tables:
            table = table.setdefault(inner, {})
        table[name] = value
    process.setdefault("datasets", [process.pop("dataset")])
    return json.dumps({"job": kind, "config": {"name": "kite", "process": [process]}})


def by_hand(old, new):
    text = (FOLDER / "by-hand.yaml").read_text()
    assert old in text
    return text.replace(old, new)


class Importer:
    """Imports through one server, since a start of the program takes far longer than an import."""

    def __init__(self, folder):
        self.folder, self.server = folder, Server(folder)

    def check(self, text, expected, unsupported=()):
        status, result = self.server.request("/api/import", text.encode())
        assert status == 200, result
        values = flat(json.loads(json.dumps(result["settings"]).replace(f"{self.folder}/", "")))
        assert {key: values.get(key) for key in expected} == expected
        lines = result["report"].partition("\nUnsupported\n")[2].partition("To check\n")[0].splitlines()
        keys = {key for line in lines for key in line.strip().split(": ")[0].split(", ")}
        assert {key for key in keys if not key.endswith("(its default)")} == set(unsupported)

    def refuses(self, text, words):
        status, result = self.server.request("/api/import", text.encode())
        assert status == 400
        assert words in result["error"]


@pytest.fixture(scope="module")
def importer(tmp_path_factory):
    importer = Importer(tmp_path_factory.mktemp("ai-toolkit"))
    yield importer
    importer.server.close()


def leaves(value, key=""):
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or not value:
        return [key]
    return [leaf for name, inner in value.items() for leaf in leaves(inner, f"{key}.{name}".strip("."))]


def test_yaml_as_written_by_hand(project):
    result = own(project, "ai-toolkit/by-hand.yaml")
    result.has({"model.path": "black-forest-labs/FLUX.1-dev", "memory.quantize": "fp8", "train.ema.decay": 0.98})
    result.has({"adapter.rank": 8, "adapter.alpha": 8, "train.steps": 1200, "objective.prior_weight": 0.5})
    result.has({"optimizer.name": "adamw8bit", "optimizer.lr": 2e-4, "optimizer.eps": 1e-6})
    result.has({"objective.timesteps": "logit_normal", "objective.shift": 1, "objective.guidance": 1})
    result.has({"output.dir": "output/lanterns_v2", "output.name": "lanterns_v2", "output.keep_exports": 2})
    data = {"resolution": [48, 64], "trigger": "l4nt", "captions.trigger_anywhere": True, "upscale": False}
    result.has({f"data.0.{key}": value for key, value in data.items()})
    result.has({"data.1.resolution": 32, "data.1.regularize": True, "data.1.repeats": 3, "data.1.trigger": None})
    result.has({"data.1.path": "photos", "data.1.captions.dropout": 0.1, "data.1.captions.fallback": "a lamp"})
    result.has({"sample.every": 300, "sample.size": "64x64", "sample.seed": 7, "sample.guidance": 3, "sample.steps": 2})
    assert result.values["sample.prompts"] == [
        {"prompt": "l4nt in fog"},
        {"prompt": 'a card that says "lanterns_v2": #1', "size": "96x80", "steps": 4, "guidance": 2.5, "seed": 3},
        {"prompt": "a child's l4nt", "seed": 9},
    ]
    assert not result.unsupported()
    metrics = project.train({"model.path": project.model, "train.steps": 2, "cache.dir": "cache", "output.dir": "run"})
    assert len(metrics) == 2
    assert len(project.names("samples")) == 2 * 3  # at the start and at the end


def test_json_as_its_page_saves_it(project):
    result = own(project, "ai-toolkit/page.json")
    result.has({"adapter.rank": 24, "adapter.targets": ["default"], "train.steps": 900, "train.accumulation": 2})
    result.has({"optimizer.weight_decay": 2e-4, "objective.timesteps": "uniform", "train.ema.decay": None})
    result.has({"data.0.captions.missing": "empty", "objective.unmasked_weight": None, "sample.negative": "blur"})
    assert result.values["sample.prompts"] == [
        {"prompt": "moss on a wall"},
        {"prompt": "a stone", "size": "96x64", "seed": 4},
        {"prompt": "bark", "seed": 4, "negative": "wet"},
    ]
    assert result.unsupported() == {"train.timestep_type"}
    source = [key.removeprefix("config.process.0.") for key in leaves(json.loads((FOLDER / "page.json").read_text()))]
    reported = [key["key"] for key in result.report["keys"] if key["stated"]]
    assert sorted(reported) == sorted([*source, "sample.samples.2.--n"])


def test_the_process_alone_as_its_log_shows_it(importer):
    process = json.loads((FOLDER / "page.json").read_text())["config"]["process"][0]
    expected = {"adapter.rank": 24, "data.0.path": "photos", "output.dir": None}
    importer.check(json.dumps(process), expected, {"train.timestep_type"})


def test_its_defaults(project):
    (project.folder / "job.json").write_text(job({"model.arch": "sdxl", "train": {}, "sample.prompts": ["a kite"]}))
    result = Imported(project, "job.json")
    result.has({"adapter.name": "lora", "adapter.rank": 4, "adapter.alpha": 1, "adapter.text_encoders": False})
    result.has({"train.steps": 1000, "train.precision": "fp32", "train.max_grad_norm": 1, "data.0.resolution": 512})
    result.has({"optimizer.name": "adamw", "optimizer.lr": 1e-6, "optimizer.weight_decay": 0.01})
    result.has({"output.save_every": 1000, "output.keep": 5, "output.dtype": "fp16", "model.prediction": None})
    result.has({"sample.every": 100, "sample.size": "512x512", "sample.guidance": 7, "sample.steps": 20})


MEANINGS = {
    "alpha is the rank": ({"network.linear": 32, "network.linear_alpha": 8}, {"adapter.alpha": 32}),
    "but not for SDXL": (SDXL | {"network.linear": 32, "network.linear_alpha": 8}, {"adapter.alpha": 8}),
    "rank wins": ({"network.rank": 6, "network.linear": 32}, {"adapter.rank": 6, "adapter.alpha": 6}),
    "LoKr is whole": (
        {"network.type": "lokr", "network.linear": 8, "network.lokr_factor": 4},
        {"adapter.name": "lokr", "adapter.rank": 4096, "adapter.factor": 4},
    ),
    "LoKr of low rank": (
        {"network.type": "lokr", "network.linear": 8, "network.lokr_full_rank": False},
        {"adapter.rank": 8, "adapter.factor": None},
    ),
    "no network": ({"network": None, "train.dtype": "bf16"}, {"adapter.name": "none", "train.weights": "bf16"}),
    "v": (SDXL | {"model.is_v_pred": True}, {"model.prediction": "v"}),
    "epsilon": (SDXL | {"model.is_v_pred": False}, {"model.prediction": "epsilon"}),
    "SDXL is never quantised": (SDXL | {"model.quantize": True}, {"memory.quantize": None}),
    "a tagged arch": ({"model.arch": "flux2_klein_9b:base", "model.is_flux": True}, {"objective.guidance": None}),
    "passes": (
        {"train.gradient_accumulation_steps": 4, "train.steps": 2000, "save.save_every": 200},
        {"train.accumulation": 4, "train.steps": 500, "output.save_every": 50},
    ),
    "Prodigy": ({"train.optimizer": "Prodigy", "train.lr": 1e-4}, {"optimizer.name": "prodigy", "optimizer.lr": 1}),
    "Adafactor": ({"train.optimizer": "adafactor"}, {"train.max_grad_norm": 0, "optimizer.lr": 1e-6}),
    "encoders only": (
        SDXL | {"train.train_unet": False, "train.train_text_encoder": True, "train.lr": 1e-4},
        {"optimizer.lr": 0, "optimizer.text_encoder_lr": 1e-4},
    ),
    "warm-up": ({"train.lr_scheduler": "constant_with_warmup"}, {"scheduler.warmup_steps": 1000}),
    "one cycle": ({"train.lr_scheduler": "cosine_with_restarts"}, {"scheduler.name": "cosine"}),
    "shift": ({"train.timestep_type": "shift"}, {"objective.timesteps": "uniform", "objective.shift": "resolution"}),
    "SD3's shift": ({"model.arch": "sd3", "train.timestep_type": "shift"}, {"objective.shift": 3}),
    "steps count from noise": (
        {"train.timestep_type": "linear", "train.max_denoising_steps": 750},
        {"objective.timestep_range": [0.25, 1]},
    ),
    "masks": (
        {"dataset.mask_path": "photos", "dataset.mask_min_value": 0.2},
        {"data.0.masks": "photos", "objective.unmasked_weight": 0.2},
    ),
    "alpha as a mask": (
        {"dataset.alpha_mask": True, "dataset.mask_path": "x"},
        {"data.0.alpha_mask": True, "data.0.masks": None},
    ),
    "flipped copies": (
        {"datasets": [{"folder_path": "a", "flip_x": True, "num_repeats": 3}, {"folder_path": "b"}]},
        {"data.0.repeats": 6, "data.0.flip": True, "data.1.repeats": 1},
    ),
    "one frame": ({"dataset.num_frames": 1.0}, {"data.0.path": "photos"}),
    "a weight of 0": ({"dataset.loss_multiplier": 0}, {"data.0.weight": 0}),
    "markers": (
        {"trigger_word": "k1te", "dataset.default_caption": "[name] of [trigger]"},
        {"data.0.captions.fallback": "kite of k1te"},
    ),
    "an unloaded encoder": (
        {"trigger_word": "k1te", "train.unload_text_encoder": True},
        {"data.0.captions.extension": "none", "data.0.trigger": "k1te"},
    ),
    "hub": (
        {"save.push_to_hub": True, "save.hf_repo_id": "me/kite", "save.hf_private": False},
        {"output.hub.repo": "me/kite", "output.hub.private": False},
    ),
    "no samples": ({"sample.prompts": ["a"], "train.disable_sampling": True}, {"sample.prompts": None}),
    "a block's layer": (
        {ONLY: ["transformer.single_transformer_blocks.7.proj_out"]},
        {"adapter.targets": ["single_transformer_blocks.7.proj_out"]},
    ),
    "all but": ({IGNORE: ["transformer.single_transformer_blocks."]}, {"adapter.targets": ["transformer_blocks.*"]}),
    "a word is any part": (
        {ONLY: ["single_transformer_blocks.3"], IGNORE: [f"blocks.3{digit}" for digit in range(7)]},
        {"adapter.targets": ["single_transformer_blocks.3.*", "single_transformer_blocks.37.*"]},
    ),
    "FLUX.2's own names": (
        KLEIN | {ONLY: ["double_blocks.1.img_mlp.0", "linear2"]},
        {"adapter.targets": ["transformer_blocks.1.ff.linear_in", "single_transformer_blocks.*.attn.to_out"]},
    ),
    "SDXL's saved names": (SDXL | {ONLY: ["attn2_to_k"]}, {"adapter.targets": ["transformer_blocks.*.attn2.to_k"]}),
    "outside the blocks": ({"network.transformer_only": False}, {"adapter.targets": ["all"]}),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_its_meanings(importer, name):
    settings, expected = MEANINGS[name]
    importer.check(job(settings), expected)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({}, ("train.diff_output_preservation", True)),
        ({}, ("train.content_or_style", "style")),
        ({}, ("train.noise_multiplier", 0)),
        ({}, ("train.linear_timesteps", True)),
        ({}, ("train.lr_scheduler", "linear")),
        ({}, ("train.optimizer", "automagic")),
        ({}, ("train.bypass_guidance_embedding", True)),
        ({}, ("trigger_word", "${WORD}")),
        ({}, ("save.push_to_hub", True)),
        ({}, (ONLY, ["to_q"])),
        ({}, ("dataset.network_weight", 0)),
        ({}, ("dataset.controls", ["mask"])),
        ({"model.quantize": True}, ("model.qtype", "uint3|some/adapter.safetensors")),
        (SDXL | {"network.type": "dora"}, ("network.conv", 16)),
    ],
)
def test_what_differs_is_unsupported(importer, settings, key):
    importer.check(job(settings | dict([key])), {}, {key[0].replace("dataset.", "datasets.0.")})


def test_inverted_masks_are_not_used_as_they_are(importer):
    text = job({"dataset.mask_path": "photos", "dataset.invert_mask": True})
    importer.check(text, {"data.0.masks": None}, {"datasets.0.mask_path", "datasets.0.invert_mask"})


def test_no_sample_stops_an_import(importer):
    prompts = ["a --w wide --s 5000 --d -1 --m 0.5", {"b": "c"}, "[trigger] d --h 100 --", 1984]
    importer.check(
        job({"sample.prompts": prompts, "sample.seed": -1, "sample.width": "big"}),
        {"sample.prompts": [{"prompt": "a"}, {"prompt": "d", "size": "512x96"}, {"prompt": "1984"}]},
        {f"sample.prompts.0.--{flag}" for flag in "wsdm"} | {"sample.prompts", "sample.seed", "sample.width"},
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model.arch": None, "model.is_v2": True}, "SD 2"),
        ({"model.arch": "qwen_image", "model.name_or_path": "Qwen/Qwen-Image-Layered"}, "Layered"),
        ({"model.arch": "krea2:o_edit", "model.model_kwargs.edit": True}, "editing"),
        ({"model.arch": "wan22_14b:t2v"}, "Wan"),
        ({"model.arch": "brand_new"}, "brand_new"),
        ({"model.arch": None, "model.is_xl": True, "model.is_ssd": True}, "SSD-1B"),
        ({"model.name_or_path": "ostris/Flex.1-alpha"}, "Flex.1"),
        ({"type": "image_reference_slider_trainer"}, "slider"),
        ({"type": "my_own"}, "my_own"),
        (KLEIN | {"embedding": {}}, "only to CLIP"),
        ({"adapter.type": "control_net"}, "ControlNet"),
        ({"network.type": "lorm"}, "lorm"),
        ({"train.train_turbo": True}, "distillation"),
        ({"dataset.control_path_1": "before"}, "datasets.0.control_path_1"),
        (KLEIN | {"dataset.controls": ["depth"]}, "picks or makes"),
        ({"dataset.num_frames": 33}, "video"),
        ({"model.is_v_pred": True}, "predicts a flow"),
        ({"model.arch": "sdxl"}, "flowmatch"),
        ({"train.train_unet": False}, "train.train_unet"),
        ({ONLY: ["double_blocks"]}, "no linear layer"),
        ({"network.linear": "many"}, "network.linear"),
    ],
)
def test_other_work_is_refused_by_name(importer, settings, words):
    importer.refuses(job(settings), words)


def test_other_jobs_and_several_processes_are_refused(importer):
    importer.refuses(job({}, kind="extract"), "extracting a LoRA")
    importer.refuses(by_hand("meta:", "    - type: sd_trainer\nmeta:"), "2 processes")


@pytest.mark.parametrize(
    ("release", "settings"),
    [
        ("sdxl-base", SDXL | {IGNORE: ["ff.", "proj_in"], "train.train_text_encoder": True}),
        ("sd3.5-large", {"model.arch": None, "model.is_v3": True, IGNORE: ["norm", "context"]}),
        ("flux2-klein-base-9b", KLEIN | {"network.type": "lokr", IGNORE: ["txt_attn", "linear1"]}),
    ],
)
def test_each_family_plans(standin, project, release, settings):
    text = job(settings | {"sample.prompts": ["a kite"], "sample.neg": "blur", "dataset.resolution": [32, 64]})
    (project.folder / "job.json").write_text(text)
    Imported(project, "job.json")
    assert project.plan({"model.path": standin(release), "sample.size": "32x32"})["updates"] == 1000


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (("  ", "\u00a0 "), {"train.steps": 1200}),
        (("l4nt", "007"), {"data.0.trigger": "007"}),
        (("l4nt", "'no'"), {"data.0.trigger": "no"}),
        (("l4nt", r'"caf\xe9\_\U0001F3EE"'), {"data.0.trigger": "caf\xe9\xa0\U0001f3ee"}),
        (("folder_path: photos", r'folder_path: "D:\art\Users\x"'), {"data.0.path": "D:/art/Users/x"}),
        (("folder_path: photos", r'folder_path: "D:\art\veg"'), {"data.0.path": "D:/art/veg"}),
        (("- <<: *photos", "- <<: [{folder_path: b}, *photos]"), {"data.1.path": "b", "data.1.resolution": 32}),
        (("job:", "train: &spare {lr: 1}\njob:"), {"optimizer.lr": 2e-4}),
        (("a child's", "INFO desk,"), {"train.steps": 1200}),
    ],
)
def test_yaml_as_people_and_programs_write_it(importer, change, expected):
    importer.check(by_hand(*change), expected)


BOMB = "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level},' * 9}]\n" for level in range(12))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a0: &a0 x\n" + BOMB, "20000 YAML values"),
        (f"a0: &a0 {'x' * 100_000}\n" + BOMB, "4 MB"),
        ("a: " + "[" * 100_000, "64 deep"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70)), "64 deep"),
        ("a: &a [*a]", "its own anchor"),
        ("a: *b", "line 2"),
        ("a: {<<: 1}", "<<"),
        ('a: "open\n', "not valid YAML"),
        ("---\na: 1", "more than one"),
    ],
    ids=["values", "bytes", "depth", "depth of aliases", "cycle", "alias", "merge", "quote", "documents"],
)
def test_bad_yaml_is_refused_quickly(importer, text, words):
    start = time.monotonic()
    importer.refuses("process: 1\n" + text, words)
    assert time.monotonic() - start < 20


def test_a_prompt_with_a_colon_is_no_yaml(project):
    (project.folder / "prompts.txt").write_text("style: ink, a heron: standing --w 768\n")
    assert Imported(project, "prompts.txt").values["sample.prompts"][0]["prompt"] == "style: ink, a heron: standing"

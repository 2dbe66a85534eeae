"""`gesso import`. The expected values follow from each trainer's documented meanings and defaults."""

import json
import shutil
import tomllib

import pytest
from diffusers.optimization import get_scheduler
from support import Project, column, refusal, release_data
from torch import nn, optim

from tools.programs import ROOT, read_metrics

SECRET = "made-up-secret"


def flat(value, key=""):
    if isinstance(value, dict) or key == "data":
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for inner, one in items for name, leaf in flat(one, f"{key}.{inner}".strip(".")).items()}
    return {key: value}


class Imported:
    def __init__(self, project, file, env=None):
        project.config.unlink()
        printed = project.gesso("import", file, "-o", "gesso.toml", "--json", env=env).stdout
        assert SECRET not in printed + project.config.read_text()
        self.report = json.loads(printed)
        self.values = flat(tomllib.loads(project.config.read_text()))
        self.fates = {key["key"]: key["fate"] for key in self.report["keys"] if key["stated"]}
        assert set(self.fates.values()) <= {"carried over", "not needed", "unsupported"}
        assert all(key["remark"] or key["targets"] for key in self.report["keys"])

    def has(self, expected):
        assert {key: self.values.get(key) for key in expected} == expected

    def unsupported(self):
        return {key for key, fate in self.fates.items() if fate == "unsupported"}


def own(project, name, env=None):
    shutil.copytree(ROOT / "tests/foreign" / name.split("/")[0], project.folder, dirs_exist_ok=True)
    return Imported(project, name.split("/")[1], env)


def test_kohya_toml_with_its_datasets_and_prompts(project):
    result = own(project, "kohya/config.toml")
    result.has({"model.path": "D:/models/base model.safetensors", "model.max_tokens": 225, "train.precision": "fp32"})
    result.has({"adapter.rank": 8, "adapter.alpha": 1, "adapter.text_encoders": True})
    result.has({"train.epochs": 3, "train.steps": None, "train.batch_size": 2, "output.keep_exports": 3})
    result.has({"optimizer.name": "prodigy", "optimizer.lr": 2e-4, "optimizer.text_encoder_lr": 3e-4})
    result.has({"optimizer.betas": [0.9, 0.95], "optimizer.d_coef": 2, "optimizer.safeguard_warmup": True})
    result.has({"scheduler.name": "polynomial", "scheduler.power": 2, "scheduler.warmup_share": 0.1})
    result.has({"objective.min_snr": 5, "objective.timestep_range": [0, 0.9], "sample.sampler": "euler"})
    result.has({"data.0.path": "photos", "data.0.resolution": 887, "data.0.repeats": 4, "data.0.captions.keep": 3})
    result.has({"data.0.captions.shuffle": True, "data.0.captions.lines": "first", "data.1.captions.keep": 2})
    result.has({"data.1.captions.shuffle": False, "data.1.regularize": True, "data.1.captions.fallback": "fox"})
    assert result.values["sample.prompts"] == [
        {
            "prompt": 'a fox, "watercolour"',
            "size": "824x1216",
            "steps": 12,
            "guidance": 5.5,
            "seed": 3,
            "negative": "blurry, dark",
        },
        {"prompt": "a café", "size": "512x512", "steps": 30, "guidance": 7.5},
    ]
    assert result.unsupported() == {"network_args.conv_dim", "optimizer_args.slice_p", "datasets.0.subsets.0.color_aug"}
    assert [line.split()[0] for line in result.report["to_check"]] == ["model.path", "data.1.path"]


def test_a_command_line_is_read_and_never_run_and_its_paths_become_those_of_wsl(project):
    result = own(project, "kohya/train.bat", {"WSL_DISTRO_NAME": "Debian"})
    result.has({"model.path": "/mnt/e/ai/models/flux1-dev.safetensors", "model.vae": "/mnt/e/ai/models/ae.sft"})
    result.has({"data.0.path": "/mnt/e/my photos", "data.0.captions.missing": "folder", "train.precision": "bf16"})
    result.has({"adapter.rank": 4, "adapter.targets": ["transformer_blocks.*"], "adapter.text_encoders": False})
    result.has({"optimizer.relative_step": True, "optimizer.lr": None, "memory.quantize": "fp8", "memory.stream": None})
    result.has({"objective.shift": "resolution", "objective.logit_std": 1.2, "objective.guidance": 3.5})
    result.has({"distributed.nproc": 2, "train.epochs": 2, "output.name": "$(touch ran)"})
    assert not (project.folder / "ran").exists()


def test_a_command_line_wins_over_its_config_file(project):
    own(project, "kohya/config.toml")
    (project.folder / "run.sh").write_text(
        "RANK=64\npython sdxl_train_network.py --config_file=config.toml \\\r\n --network_dim ${RANK}"
    )
    Imported(project, "run.sh").has({"adapter.rank": 64, "train.epochs": 3})


def test_the_guis_json(project):
    result = own(project, "kohya/gui.json")
    result.has({"adapter.name": "lokr", "adapter.factor": 8, "adapter.rank": 4096, "adapter.text_encoders": False})
    result.has({"train.epochs": 6, "train.seed": 7, "distributed.nproc": None, "optimizer.weight_decay": 0.2})
    result.has({"scheduler.cycles": 6, "scheduler.warmup_share": 0.1, "optimizer.lr": 4e-4, "sample.every": "2 epochs"})
    result.has({"objective.noise_offset": 0.05, "objective.pyramid_levels": None, "objective.timesteps": None})
    assert [prompt["seed"] for prompt in result.values["sample.prompts"]] == [1, 2]


def test_as_pasted_from_the_log(project):
    (project.folder / "log.txt").write_text(
        "```\n"
        "09:15:02-104233 INFO     Showing toml config file: config_lora.toml\n"
        "09:15:02-107410 INFO     network_dim = 12                          \n"
        '                         optimizer_args = [ "weight_decay=0.1",    \n'
        '                         "eps=1e-6",]                              \n'
        '                         train_data_dir = "C:\\training\\a-very-long-folder-n\n'
        '                         ame\\img"\n'
        "09:15:02-110954 INFO     end of toml config file: config_lora.toml\n"
        "```\n"
    )
    result = Imported(project, "log.txt")
    result.has({"adapter.rank": 12, "optimizer.eps": 1e-6, "data.0.path": "C:/training/a-very-long-folder-name/img"})


def test_as_pasted_from_a_forum(project):
    (project.folder / "post").write_text(
        '```json\n// mine\n{"model_family":\u00a0"sdxl", "output_dir": "D:\\out"}\n```'
    )
    Imported(project, "post").has({"output.dir": "D:/out", "model.path": "stabilityai/stable-diffusion-xl-base-1.0"})


def test_only_the_numbered_folders_are_taken_where_kohya_skips_others(project):
    for name in ("img/5_fox", "img/rejects"):
        shutil.copytree(project.photos, project.folder / name)
    (project.folder / "k.toml").write_text('train_data_dir = "img"\nnetwork_module = "networks.lora"')
    Imported(project, "k.toml").has({"data.0.path": "./img/5_fox", "data.1.path": None})
    assert (
        project.plan(
            {"model.path": project.model, "adapter.text_encoders": False}, "--unset", "optimizer.text_encoder_lr"
        )["samples"]
        == 30
    )


def test_simpletuner(project):
    result = own(project, "simpletuner/config.json")
    result.has({"model.path": "black-forest-labs/FLUX.1-dev", "adapter.alpha": 32, "adapter.dropout": 0.1})
    result.has({"train.steps": 2000, "train.batch_size": 4, "train.ema.decay": 0.995, "memory.quantize": "int8"})
    result.has(
        {"optimizer.name": "lion", "optimizer.weight_decay": 0.05, "scheduler.power": 0.8, "scheduler.final_lr": 4e-7}
    )
    result.has({"objective.shift": "resolution", "objective.guidance": 1, "output.save_every": 250, "output.keep": 5})
    result.has(
        {"data.0.resolution": 1024, "data.0.repeats": 3, "data.0.crop": "random", "data.0.captions.dropout": 0.1}
    )
    result.has({"data.1.resolution": 512, "data.1.repeats": 1, "data.1.regularize": True, "data.2.path": None})
    assert [prompt["size"] for prompt in result.values["sample.prompts"]] == ["1024x1024", "832x1216"]
    assert result.unsupported() == {"webhook_config"}
    captions = {use["caption"] for use in project.uses({"model.path": project.model, "train.steps": 20})}
    assert captions == {
        "",
        "ohwx fox",
        "astronaut",
        "chelsea",
        "coffee",
        "rocket",
        "motorcycle left",
        "hubble deep field",
    }


def test_onetrainer(standin, project):
    result = own(project, "onetrainer/config.json")
    result.has(
        {"adapter.name": "dora", "adapter.rank": 16, "adapter.alpha": 1, "adapter.targets": ["*attn1*", "*ff.net*"]}
    )
    result.has({"optimizer.lr": 4e-4, "optimizer.text_encoder_lr": 1e-4, "optimizer.eps": [1e-20, 0.01]})
    result.has({"scheduler.cycles": 3, "scheduler.warmup_steps": 100, "scheduler.final_lr": 1e-4})
    result.has(
        {"train.max_grad_norm": 0, "train.precision": "fp16", "output.name": "fox", "output.export_every": "2 epochs"}
    )
    result.has(
        {
            "data.0.repeats": 3,
            "data.0.flip": True,
            "data.0.captions.keep": 1,
            "data.0.masks": "photos",
            "data.1.path": None,
        }
    )
    assert result.values["sample.prompts"] == [
        {"prompt": "a fox", "seed": 42, "size": "768x768", "sampler": "dpmpp_2m"}
    ]
    assert result.unsupported() == {"concepts.0.image.enable_random_hue"}
    shutil.copy(project.photos / "coffee.png", project.photos / "coffee-masklabel.png")
    assert project.plan({"model.path": standin("sdxl-base"), "data.0.resolution": 64})["pictures"] == 6


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('network_dim = "many"', 'network_dim is "many"'),
        ("network_dim = 5000", "That comes from network_dim"),
        ('network_dim = 8\ndataset_config = "photos/coffee.png"', "coffee.png"),
        ("network_dim = 8\nv2 = true", "another model"),
        ('{"model_family": "sd3", "max_train_steps": 5, "num_train_epochs": 2}', "both set"),
        ('{"model_family": "wan"}', "model_family"),
        ('{"model_family": "sd3",}', "line 1"),
        ('{"__version": 12, "model_type": "FLUX_2"}', "Upgrade"),
        ('{"__version": 11, "model_type": "FLUX_2", "concepts": [3]}', "concepts.0"),
        ("Dear diary", "not a config"),
    ],
)
def test_an_import_is_all_or_nothing(project, text, words):
    (project.folder / "source").write_text(text)
    project.refuses("nothing was written", words, words=("import", "source", "-o", "new.toml"))
    assert not (project.folder / "new.toml").exists()


def test_it_overwrites_nothing_and_reports_in_words(project):
    source, before = ROOT / "tests/foreign/kohya/config.toml", project.config.read_text()
    refusal(project.gesso("import", source, status=2), "already exists")
    assert project.config.read_text() == before
    printed = project.gesso("import", source, "-o", "new.toml").stdout
    assert "network_alpha (its default) -> adapter.alpha = 1" in printed
    assert "gradient_checkpointing: the memory planner chooses that" in printed


PUBLISHED = {
    "simpletuner/config.json": "sd3.5-large",
    "kohya/config_lora.toml": "sdxl-base",
    "fluxgym/train.sh": "flux1-dev",
    "onetrainer/version-10.json": "flux2-klein-base-9b",
    "onetrainer/version-11.json": "flux2-klein-base-9b",
}


def reference_rates(peak, final, warmup, updates, cycles):
    optimizer = optim.SGD([nn.Parameter()], lr=1)
    shape = get_scheduler("cosine_with_restarts", optimizer, None, warmup, updates, cycles).lr_lambdas[0]
    return [peak * shape(done) if done < warmup else final + (peak - final) * shape(done) for done in range(updates)]


@pytest.mark.parametrize("name", PUBLISHED)
def test_real_configs_import_plan_and_train(standin, tmp_path, name):
    source, release = release_data(f"foreign-configs/{name}"), PUBLISHED[name]
    project, model = Project(tmp_path), standin(release)
    result = Imported(project, source)
    text = source.read_text()
    if source.suffix == ".sh":
        stated = {word[2:] for word in text[text.index(".py") :].split() if word.startswith("--")}
    else:
        stated = set(flat(tomllib.loads(text) if source.suffix == ".toml" else json.loads(text)))
    assert stated <= result.fates.keys()

    paths = {"data.0.path": "photos", "output.dir": "run"}
    parts = {"model.vae": "vae", "model.clip_l": "text_encoder", "model.t5": "text_encoder_2"}
    parts = {key: folder for key, folder in parts.items() if key in result.values}
    cards = (
        ("--nproc", "8", "--set", "memory.budget=80GiB") if "simpletuner" in name else ("--set", "memory.budget=24GiB")
    )
    real = {"model.path": release_data(f"releases/{release}"), "memory.host_budget": "64GiB"}
    plan = project.plan(paths | real, "--device", "cuda", *cards, *(word for key in parts for word in ("--unset", key)))
    assert plan["fits"]

    small = {"model.path": model, "data.0.resolution": 32, "train.steps": 2} | {
        key: model / folder for key, folder in parts.items()
    }
    if "simpletuner" in name:
        result.has(
            {"adapter.name": "none", "distributed.wrap": ["JointTransformerBlock"], "optimizer.betas": [0.9, 0.99]}
        )
        result.has(
            {"train.epochs": 133, "train.batch_size": 24, "objective.timesteps": "uniform", "objective.shift": 1}
        )
        result.has(
            {"sample.prompts": None, "cache.fill": "on_demand", "output.save_every": 50, "model.max_tokens": 154}
        )
        assert result.values["model.vae"].endswith("custom_vae.safetensors")
        small |= {"distributed.nproc": 2}
        curve = project.plan(paths | small | {"train.steps": 1991})["lr"]["curve"]
        assert curve == pytest.approx(reference_rates(6e-5, 4e-6, 500, 1991, 6)[::10])
    elif "kohya" in name:
        result.has(
            {"adapter.rank": 32, "adapter.alpha": 16, "optimizer.name": "adamw8bit", "optimizer.weight_decay": 0.1}
        )
        result.has(
            {"scheduler.cycles": 3, "scheduler.warmup_steps": 388, "data.0.upscale": False, "train.precision": "fp16"}
        )
        assert (plan["updates"], plan["batch_size"], plan["adapter"]["text_encoder_lr"]) == (7770, 3, 2e-5)
        assert [prompt["size"] for prompt in result.values["sample.prompts"]] == ["832x1216"]
        small |= {"sample.prompts.0.size": "32x48"}
    elif "fluxgym" in name:
        result.has({"adapter.rank": 4, "adapter.alpha": 1, "adapter.targets": ["single_transformer_blocks.*"]})
        result.has({"objective.shift": 3.1582, "objective.timesteps": "logit_normal", "train.max_grad_norm": 0})
        result.has(
            {"optimizer.lr": 8e-4, "optimizer.relative_step": False, "data.0.repeats": 10, "memory.quantize": "fp8"}
        )
    else:
        result.has(
            {"adapter.alpha": 1, "memory.quantize": "int8", "compile.matmul": "int8", "scheduler.warmup_steps": 200}
        )
        result.has({"train.epochs": 40, "optimizer.lr": 3e-5, "objective.shift": "resolution", "memory.stream": None})
        assert not result.unsupported()
    project.gesso("train", settings=paths | small)
    assert column(read_metrics(project.run), "step") == [1, 2]
    if "simpletuner" in name:
        ran = json.loads((project.run / "plan.json").read_text())
        assert (ran["ranks"], ran["strategy"], ran["compile"]) == (2, "fsdp", "autotune")

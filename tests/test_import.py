"""What holds for `gesso import` whatever the trainer."""

import json
import tomllib

import pytest
from diffusers.optimization import get_scheduler
from importing import Imported, flat
from support import Project, column, refusal, release_data
from torch import nn, optim

from tools.programs import ROOT, read_metrics


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('network_dim = "many"', 'network_dim is "many"'),
        ("network_dim = 5000", "That comes from network_dim"),
        ('network_dim = 8\ndataset_config = "photos/coffee.png"', "coffee.png"),
        ('{"max_resolution": "1024,1024", "noise_offset_type": "Both"}', "Original or Multires"),
        ("network_dim = 8\nv2 = true", "another model"),
        ('{"model_family": "sd3", "max_train_steps": 5, "num_train_epochs": 2}', "both set"),
        ('{"model_family": "wan"}', "model_family"),
        ('{"model_family": "sd3",}', "line 1"),
        ('{"__version": 12, "model_type": "FLUX_2"}', "Upgrade"),
        ('{"__version": 11, "model_type": "FLUX_2", "concepts": [3]}', "concepts.0"),
        ("[b]\nnetwork_dim = 8\n[a]\nnetwork_dim = 4", "network_dim is set in two sections"),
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


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("python -m musubi_tuner.flux_2_train_network --dit a.safetensors --network_dim 6", {"adapter.rank": 6}),
        ("python sdxl_train_network.py --max_grad_norm inf", {"train.max_grad_norm": 0}),
        (
            "# or: python flux_train_ui.py --x\njob: extension\nconfig:\n  process:\n  - type: sd_trainer\n"
            "    trigger_word: kim's\n    model: {is_flux: true, name_or_path: a/b}\n"
            "    datasets: [{folder_path: photos}]\n",
            {"data.0.trigger": "kim's"},
        ),
    ],
)
def test_a_module_an_endless_limit_and_a_command_in_a_comment(project, text, expected):
    (project.folder / "source").write_text(text)
    Imported(project, "source").has(expected)

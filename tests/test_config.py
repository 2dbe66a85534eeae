"""Configs, `gesso init` and the command line."""

import json
import tomllib

import pytest
from support import MINIATURE, call, refusal

from tools.programs import GESSO


def edit(project, old, new):
    text = project.config.read_text()
    assert old in text
    project.config.write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("steps = 4", "stesp = 4", ["gesso.toml:11", "train.stesp", "Did you mean train.steps?"]),
        ("[train]", "[trian]", ["gesso.toml:10", "Did you mean train?"]),
        ("resolution", "resolutoin", ["gesso.toml:8", "data.0.resolution"]),
        ("[model]\npath", "[model]\npth", ["gesso.toml:4", "model.path"]),
        ("steps = 4", "steps = 4\nlr = 1e-4", ["optimizer.lr"]),
        ("steps = 4", "steps = 7770\nepochs = 10", ["train.epochs and train.steps are both set (10 and 7770)"]),
        ("steps = 4", "", ["steps or epochs"]),
        ("steps = 4", "steps = 0", ["gesso.toml:11", "from 1"]),
        ("steps = 4", "steps = 2.5", ["whole number"]),
        ("steps = 4", 'steps = "4"', ["whole number"]),
        ("steps = 4", "steps = 4\naccumulation = 2\nglobal_batch = 4", ["train.accumulation", "train.global_batch"]),
        ("steps = 4", "steps = 4\nmax_grad_norm = nan", ["is nan"]),
        ('"fp32"', '"fp8"', ['"bf16"']),
        ('"photos"', '"C:\\Users\\me\\photos"', ["gesso.toml:7", "single quotes"]),
        ('"photos"', "“photos”", ["gesso.toml:7", "straight quotes"]),
        ('"photos"', '"nowhere"', ["nowhere", "data.0.path"]),
        (str(MINIATURE), "nowhere", ["gesso.toml:4", "nowhere does not exist"]),
        (str(MINIATURE), "photos", ["model_index.json", "flux1"]),
        ("version = 1", "version = 2", ["version 2", "Upgrade"]),
        ('dir = "run"', 'dir = "photos/run"', ["output.dir", "data.0.path"]),
        ('dir = "cache"', 'dir = "photos"', ["cache.dir", "data.0.path"]),
    ],
)
def test_a_fault_in_the_file_gives_one_message(project, old, new, words):
    edit(project, old, new)
    project.refuses(*words)
    assert not project.run.exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer.name": "adam"}, ['Did you mean "adamw"?']),
        ({"optimizer.weight_decy": 0}, ["--set", "optimizer.weight_decay"]),
        ({"optimizer.betas": [0.9]}, ["a list of 2 numbers"]),
        ({"optimizer.adamw.eps": -1}, ["optimizer.adamw.eps"]),
        ({"scheduler.warmup_steps": 1, "scheduler.warmup_share": 0.1}, ["warmup_steps", "warmup_share"]),
        ({"scheduler.final_lr": 0.1}, ["scheduler.final_lr", "optimizer.lr"]),
        ({"train.steps": 1, "train.epochs": 1}, ["both set"]),
        ({"output.save_every": "1 fortnight"}, ['"1 epoch"']),
        ({"memory.budget": 12}, ['"12GiB"']),
        ({"train.device": "gpu"}, ["cuda"]),
        ({"train.device": "cuda:63"}, ["cuda:63", "--device cpu"]),
        ({"data.5.path": "x"}, ["data.0.path"]),
        ({"sample.prompts": [{"promt": "a cat"}]}, ["sample.prompts.0.prompt"]),
        ({"sample.prompts": ["a cat"], "sample.size": "60x64"}, ["multiples of 8"]),
    ],
)
def test_a_bad_setting_gives_one_message(project, settings, words):
    project.refuses(*words, settings=settings)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "train"),
        (["train", "--nwe"], "--nwe"),
        (["train", "other.toml"], "gesso init"),
        (["plan", "--set", "x"], "--set"),
    ],
)
def test_a_bad_command_line(project, words, expected):
    project.refuses(expected, words=words)


def test_help_and_version():
    assert "--from" in call(GESSO, "train", "--help").stdout
    assert "LibTorch" in call(GESSO, "--version").stdout


def test_set_and_unset(project):
    assert project.plan({"train.epochs": 3})["updates"] == 18
    assert project.plan({"data.1.path": "photos", "data.1.repeats": 2})["samples"] == 18
    assert project.plan({}, "--unset", "output.dir", "--set", "output.name=2024")["output"] == str(
        project.folder / "runs/2024"
    )


def test_a_plugins_subtable_applies_only_when_it_is_chosen(project):
    edit(project, "[cache]", "[scheduler]\nwarmup_steps = 1\n[scheduler.cosine]\nwarmup_steps = 3\n[cache]")
    assert project.plan()["lr"]["warmup_steps"] == 1
    assert project.plan({"scheduler.name": "cosine"})["lr"]["warmup_steps"] == 3
    assert project.plan({"scheduler.name": "cosine", "scheduler.warmup_steps": 2})["lr"]["warmup_steps"] == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_as_windows_saves_it(project, encoding):
    expected = project.plan({"memory.budget": "1GiB", "memory.host_budget": "1GiB"})
    project.config.write_bytes(project.config.read_text().replace("\n", "\r\n").encode(encoding))
    assert project.plan({"memory.budget": "1GiB", "memory.host_budget": "1GiB"}) == expected


def test_paths_start_at_the_configs_folder(project):
    assert json.loads(call(GESSO, "plan", project.config, "--json", cwd="/").stdout)["output"] == str(project.run)


@pytest.mark.parametrize("folder", ["new folder", "photos"])
def test_init_writes_a_config_that_trains_and_never_overwrites_one(project, folder):
    words = ("init", folder, "--model", MINIATURE, "--data", "photos")
    project.gesso(*words)
    config = project.folder / folder / "gesso.toml"
    assert tomllib.loads(config.read_text())["data"][0]["resolution"] == 64
    assert "photos-000002.safetensors" in project.gesso("train", config, settings={"train.steps": 2}).stdout
    refusal(project.gesso(*words, status=2), "already exists")

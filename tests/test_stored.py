"""Files and plugins of each released version, which every later Gesso must take. Never write tests/stored again."""

import json
import re
import shutil
import tomllib

import pytest
from support import TEST_PLUGINS, column

from tools.programs import ROOT, read_metrics


@pytest.fixture(params=sorted(path.name for path in ROOT.glob("tests/stored/v*")))
def stored(project, request):
    shutil.copytree(ROOT / "tests/stored" / request.param, project.folder, dirs_exist_ok=True)
    project.own_model()
    return project


def test_the_config_keeps_every_setting(stored):
    written = tomllib.loads(stored.config.read_text())
    stored.gesso("train", "--new")
    saved = tomllib.loads((stored.folder / "run-2/config.toml").read_text())
    for table in ("adapter", "train", "objective", "optimizer", "scheduler", "compile", "memory", "distributed"):
        assert {key: saved[table][key] for key in written[table]} == written[table]


def test_the_checkpoint_continues_as_the_run_did(stored):
    assert "Continuing from" in stored.gesso("train").stderr
    expected = json.loads((stored.folder / "unbroken.json").read_text())
    for key in ("loss", "grad_norm", "lr"):
        assert column(read_metrics(stored.run), key) == pytest.approx(expected[key], rel=1e-4)


def test_the_export_loads(stored):
    words = ("sample", "--model", "model", "--prompt", "a red circle", "--device", "cpu")
    stored.gesso(*words, "--out", "plain.png")
    stored.gesso(*words, "--out", "adapted.png", "--adapter", "run/exports/cat-000002.safetensors")
    assert (stored.folder / "plain.png").read_bytes() != (stored.folder / "adapted.png").read_bytes()


def declarations(header):
    code = re.sub(r"//.*", "", header.read_text())
    return {" ".join(statement.split()) for statement in re.split(r"[;{}]|^#.*", code, flags=re.MULTILINE)}


def test_all_that_sdk_1_0_declared_is_still_declared():
    stored = ROOT / "tests/stored/sdk-1.0/include"
    headers = [file.relative_to(stored) for file in stored.rglob("*.h")]
    assert headers
    for name in headers:
        [current] = ROOT.glob(f"sdk/*/include/{name}")
        assert declarations(stored / name) <= declarations(current), name


def test_a_plugin_that_was_built_on_sdk_1_0_trains_a_bundled_family(project):
    """test_conformance.py checks all its components."""
    shared = {"optimizer.lr": 0.01, "scheduler.warmup_steps": 2, "optimizer.momentum": 0.9}
    expected = project.train(shared | {"optimizer.name": "sgd", "output.dir": "bundled"})
    stored = {"optimizer.name": "momentum", "scheduler.name": "ramp", "compile.name": "handmade"}
    metrics = project.train(shared | stored, "--plugin", TEST_PLUGINS / "toy.so")
    for key in ("lr", "loss", "grad_norm"):
        assert column(metrics, key) == pytest.approx(column(expected, key), rel=1e-4)

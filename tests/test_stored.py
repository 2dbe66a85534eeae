"""Files of each released format version, which every later Gesso must open. Never write tests/stored again."""

import json
import shutil
import tomllib

import pytest
from support import column

from tools.programs import ROOT, read_metrics


@pytest.fixture(params=sorted(path.name for path in (ROOT / "tests/stored").iterdir()))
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

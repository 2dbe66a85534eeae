"""Files and plugins of each released version, which every later Gesso must take. Never write tests/stored again."""

import ctypes
import json
import shutil
import tomllib

import pytest
import torch
from safetensors.torch import save_file
from support import TEST_PLUGINS, Project, call, column, read_tensors

from tools.programs import GESSO, ROOT, read_metrics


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
    """Versions of libvips round differently as they scale, so the photographs come as 8.14's cached latents."""
    shutil.copytree(ROOT / "tests/latents", stored.folder / "cache")
    assert "Continuing from" in stored.gesso("train").stderr
    expected = json.loads((stored.folder / "unbroken.json").read_text())
    for key in ("loss", "grad_norm", "lr"):
        assert column(read_metrics(stored.run), key) == pytest.approx(expected[key], rel=1e-4)


def test_the_export_loads(stored):
    words = ("sample", "--model", "model", "--prompt", "a red circle", "--device", "cpu")
    stored.gesso(*words, "--out", "plain.png")
    stored.gesso(*words, "--out", "adapted.png", "--adapter", "run/exports/cat-000002.safetensors")
    assert (stored.folder / "plain.png").read_bytes() != (stored.folder / "adapted.png").read_bytes()


def digest(data):
    class Hash(ctypes.Structure):
        _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))

    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.restype = Hash
    result = function(data, ctypes.c_size_t(len(data)))
    return f"{result.high:016x}{result.low:016x}"


@pytest.mark.parametrize("encoders", [True, False])
def test_an_sdxl_run_that_still_has_the_last_layer_of_clip_l(standin, tmp_path, encoders):
    """Version 1.0 trained that layer, and cached the pooled vector that it leads to."""
    project = Project(tmp_path, standin("sdxl-base"))
    settings = {"adapter.text_encoders": encoders, "scheduler.name": "constant", "train.batch_size": 4}
    expected = column(project.train(settings | {"output.dir": "unbroken"}), "loss")
    project.train(settings | {"train.steps": 2})
    if encoders:
        folder = project.run / "checkpoints/step-000002"
        state = json.loads((folder / "state.json").read_text())
        for file in folder.glob("*.safetensors"):
            tensors = read_tensors(file)
            first = [name for name in tensors if name.startswith("text_encoder.text_model.encoder.layers.0.")]
            save_file(tensors | {name.replace("layers.0", "layers.1"): tensors[name].clone() for name in first}, file)
            state["checksums"][file.name] = digest(file.read_bytes())
        (folder / "state.json").write_text(json.dumps(state))
    else:
        entries = [
            file for file in tmp_path.glob("cache/v1/*/*.safetensors") if "text_encoder.hidden" in read_tensors(file)
        ]
        assert len(entries) > 2
        for file in entries[::2]:
            hidden, pooled = read_tensors(file)["text_encoder.hidden"], torch.ones(1, 16)
            summed = b"%stext_encoder.hiddenFloat[1, 77, 16]%s" % (file.stem.encode(), hidden.numpy().tobytes())
            summed += b"text_encoder.pooledFloat[1, 16]" + pooled.numpy().tobytes()
            save_file(
                {"text_encoder.hidden": hidden, "text_encoder.pooled": pooled}, file, {"checksum": digest(summed)}
            )
    printed = project.gesso("train", settings=settings).stderr
    assert "Continuing from" in printed
    assert "damaged" not in printed
    assert column(read_metrics(project.run), "loss") == expected


def test_a_plugin_that_was_built_on_sdk_1_0_trains_a_bundled_family(project):
    """test_conformance.py checks all its components."""
    shared = {"optimizer.lr": 0.01, "scheduler.warmup_steps": 2, "optimizer.momentum": 0.9}
    expected = project.train(shared | {"optimizer.name": "sgd", "output.dir": "bundled"})
    stored = {"optimizer.name": "momentum", "scheduler.name": "ramp", "compile.name": "handmade"}
    metrics = project.train(shared | stored, "--plugin", TEST_PLUGINS / "toy.so")
    for key in ("lr", "loss", "grad_norm"):
        assert column(metrics, key) == pytest.approx(column(expected, key), rel=1e-4)


@pytest.mark.parametrize("name", ["pixart", "radam"])
def test_the_example_plugins_of_sdk_1_0_pass(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    file = TEST_PLUGINS / f"sdk-1.0/{name}.so"
    assert b"\nsdk=1.0\n" in file.read_bytes()
    printed = call(GESSO, "check-plugin", file, "--device", "cpu").stdout
    assert name in printed
    assert f"passed {printed.count(': ok')} checks" in printed

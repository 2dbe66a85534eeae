"""A model folder that is not whole gives one clear message."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize(
    "name",
    [
        WEIGHTS,
        "text_encoder_2/model.safetensors",
        "vae/config.json",
        "scheduler/scheduler_config.json",
        "tokenizer/merges.txt",
        "tokenizer_2/tokenizer.json",
    ],
)
def test_a_missing_file(project, name):
    (project.own_model() / name).unlink()
    project.refuses(*name.split("/"), "ownload")


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_safetensors_file(project, kept):
    file = project.own_model() / WEIGHTS
    file.write_bytes(file.read_bytes()[:kept])
    project.refuses(file, "truncated")
    assert not project.run.exists()


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (WEIGHTS, b"<!DOCTYPE html><html>Please log in</html>", "not a safetensors file"),
        (WEIGHTS, (7).to_bytes(8, "little") + b'{"a":1}', "damaged"),
        ("transformer/config.json", b'{"num_layers": ', "not valid JSON"),
        ("tokenizer/vocab.json", b'{"a": ', "damaged"),
        ("model_index.json", b'{"_class_name": "SanaPipeline"}', "SanaPipeline"),
    ],
)
def test_a_file_with_other_contents(project, name, contents, words):
    (project.own_model() / name).write_bytes(contents)
    project.refuses(words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"proj_out.bias": None}, "1 missing tensor (proj_out.bias)"),
        ({"extra.weight": np.ones(1)}, "1 unexpected tensor (extra.weight)"),
        ({"proj_out.bias": np.ones(3)}, "proj_out.bias has the shape [3], but should have [16]"),
        ({"proj_out.bias": np.ones(16, np.int8)}, "quantised"),
    ],
)
def test_tensors_that_do_not_match_the_config(project, change, words):
    file = project.own_model() / WEIGHTS
    save_file({name: tensor.copy() for name, tensor in (load_file(file) | change).items() if tensor is not None}, file)
    project.refuses(words)


def test_a_missing_shard(project):
    file = project.own_model() / WEIGHTS
    file.rename(file.with_name("part-1.safetensors"))
    index = {"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}}
    file.with_name(file.name + ".index.json").write_text(json.dumps(index))
    project.refuses("part-2.safetensors is missing")


@pytest.mark.parametrize(
    "change",
    [{"num_attention_heads": "four"}, {"axes_dims_rope": [2, 2, 2]}, {"in_channels": 384}, {"joint_attention_dim": 8}],
)
def test_a_config_that_cannot_be_run(project, change):
    file = project.own_model() / "transformer/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    project.refuses(file, *change, words=["plan"])

"""Input past the stated limits is refused, in little memory. JSON as Python writes it is not."""

import json
import math
import os
import struct

import pytest
from importing import Imported

from bench.processes import run
from tools.programs import GESSO

WEIGHTS = "model/transformer/diffusion_pytorch_model.safetensors"
DEEP = b"[" * 200_000


def with_length(header):
    return struct.pack("<Q", len(header)) + header


CASES = {
    "long caption": ("photos/coffee.txt", b"a " * 20_000, 0, "longer than 32 KiB"),
    "huge caption": ("photos/coffee.txt", b"a", 8 << 30, "larger than 1 MiB"),
    "huge table": ("photos/metadata.csv", b"a", 8 << 30, "larger than 256 MiB"),
    "deep row": ("photos/metadata.jsonl", DEEP, 0, "nested"),
    "deep folders": ("photos/" + "d/" * 70 + "a.txt", b"", 0, "64 deep"),
    "huge header": (WEIGHTS, struct.pack("<Q", 4 << 30) + b"{", 8 << 30, "header"),
    "deep header": (WEIGHTS, with_length(b'{"a":' + DEEP), 0, "nested"),
    "crowded header": (WEIGHTS, with_length(b'{"a":[' + b"{}," * 20_000_000 + b"0]}"), 0, "values"),
    "deep model config": ("model/transformer/config.json", DEEP, 0, "nested"),
    "huge tokenizer": ("model/tokenizer/vocab.json", b"{", 8 << 30, "larger than"),
    "deep config": ("gesso.toml", b"a." * 100_000 + b"a = 1", 0, "too many"),
    "nested config": ("gesso.toml", b"a = " + DEEP, 0, "nested"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_quick_refusal_within_a_gibibyte(project, case):
    name, contents, sparse_size, words = CASES[case]
    project.own_model()
    file = project.folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(contents)
    os.truncate(file, sparse_size or len(contents))
    refused = run([GESSO, "train", project.config], status=2)
    file.unlink()
    assert words in refused.log
    assert len(refused.log) < 5000
    assert refused.resident_bytes < 1 << 30


def test_a_quote_in_a_comment_hides_no_nesting(project):
    (project.folder / "theirs.json").write_bytes(b'{ /* 5" */ "a": ' + DEEP)
    assert "nested more than 64 deep" in project.gesso("import", "theirs.json", "-o", "new.toml", status=2).stderr


@pytest.mark.parametrize("space", ["", " ", "\n"])
def test_pythons_infinity_is_imported(project, space):
    source = '{"pretrained_model_name_or_path": "a/b", "sdxl": true, "network_dim": 4, "max_grad_norm":%sInfinity}'
    (project.folder / "theirs.json").write_text(source % space)
    Imported(project, "theirs.json").has({"train.max_grad_norm": 0})


def test_a_tokenizers_settings_may_have_pythons_infinity(project):
    project.own_model()
    file = project.folder / "model/tokenizer/tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_max_length": math.inf}))
    assert len(project.train({"train.steps": 1})) == 1

"""Input past the stated limits is refused, in little memory."""

import os
import struct
import subprocess

import pytest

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
    with subprocess.Popen([GESSO, "train"], cwd=project.folder, stderr=subprocess.PIPE, text=True) as process:
        message = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    file.unlink()
    assert os.waitstatus_to_exitcode(status) == 2, message[:1000]
    assert words in message
    assert len(message) < 5000
    assert usage.ru_maxrss < 1 << 20

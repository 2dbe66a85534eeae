"""`gesso check-plugin`, on the bundled plugins, on one from SDK 1.0, and on some with mistakes."""

import re
from pathlib import Path

import pytest
from support import DEVICE, TEST_PLUGINS, call, refusal

from tools.programs import BUILD, GESSO


@pytest.fixture(autouse=True)
def own_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def check(file, status=0):
    return call(GESSO, "check-plugin", file, "--device", DEVICE, status=status)


def failures(printed):
    """The claims that do not hold, by component."""
    found = {}
    for line in printed.splitlines():
        if not line.startswith(" "):
            claims = found[line.split()[1]] = []
        elif line.endswith(": FAILED"):
            claims.append(line.strip().removesuffix(": FAILED"))
    return found


@pytest.mark.parametrize(
    "file", [*sorted(BUILD.glob("lib/gesso/plugins/*.so")), TEST_PLUGINS / "toy.so"], ids=lambda file: file.stem
)
def test_it_passes(file, tmp_path):
    printed = check(file).stdout
    assert f"passed {printed.count(': ok')} checks" in printed
    assert not list(tmp_path.glob("gesso-check-*"))


def test_each_mistake_is_found():
    result = check(TEST_PLUGINS / "sloppy.so", status=1)
    found = failures(result.stdout)
    assert {"its wrap classes and exclusions exist", "bodies can run twice", "exported adapters load back"} <= set(
        found["noisy"]
    )
    assert "an adapter's gradients are the same with gradient checkpointing" in found["noisy"]
    assert "all weights' gradients are the same with block swap" in found["hoarding"]
    assert found["climber"] == [
        "it descends",
        "its state has the declared bytes",
        "it resumes exactly",
        "it can step one parameter at a time",
        "it is right on shards",
        "it rounds bf16 without bias",
    ]
    assert found["mistyped"] == ["options have help, and defaults that they accept"]
    assert len(found["counter"]) == 3
    assert "no block of the class Mixr. It has: Mixer" in result.stdout
    kept = re.search(r"are in (.*)\.", refusal(result))[1]
    assert list(Path(kept).glob("noisy-*/gesso.toml"))


def test_wrong_kernels_are_named():
    printed = check(TEST_PLUGINS / "faulty.so", status=1).stdout
    for words in ("norm_modulate: its output is off", "gated_residual: a gradient is off", "No execution plans"):
        assert words in printed


def test_an_unfit_file_is_refused(tmp_path):
    refusal(check(TEST_PLUGINS / "witness_next_major.so", status=2), "SDK 2.0")
    refusal(check(tmp_path / "absent.so", status=2), "does not exist")

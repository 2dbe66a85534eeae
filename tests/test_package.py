"""The tarball, unpacked on a machine that has PyTorch, or the wrong one, or none."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import READS_JPEG_XL, Project, call, refusal

from demo.pictures import NIGHT, PAPER
from tools.dev.gpu import package_folder
from tools.dev.package import pack
from tools.programs import BUILD


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package") / "un packed"
    folder.mkdir()
    call("tar", "-C", folder, "--strip-components=1", "-xf", pack(BUILD, folder.parent))
    return folder


@pytest.fixture(autouse=True)
def activated(monkeypatch):
    monkeypatch.delenv("GESSO_TORCH", raising=False)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")


def test_the_demo_darkens_the_ground(top, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('the working folder was searched')")
    printed = call(top / "bin/gesso-demo", "--set", "train.steps=100", cwd=tmp_path).stdout
    for name, ground in (("before", PAPER), ("after", NIGHT)):
        file = tmp_path / f"gesso-demo/{name}.png"
        assert str(file) in printed
        assert np.abs(np.asarray(Image.open(file), dtype=int)[:6, :6] - ground).mean() < 40


@pytest.mark.skipif(not READS_JPEG_XL, reason="this libvips has no modules for HEIF and JPEG XL to pack")
def test_it_decodes_with_its_own_libraries(top, tmp_path):
    import pillow_jxl  # noqa: F401

    project = Project(tmp_path, program=top / "bin/gesso").with_one_picture()
    for name in ("a.avif", "b.jxl"):
        project.add_picture(name, Image.new("RGB", (64, 64), "red"))
    result = project.gesso("cache", env={"LD_DEBUG": "libs"})
    assert "3 images" in result.stdout
    started = {line.split("calling init: ")[1] for line in result.stderr.splitlines() if "calling init: " in line}
    for name in ("libvips", "vips-heif", "libjxl", "libcurl", "libexpat"):
        assert {file.startswith(str(top)) for file in started if name in file} == {True}


@pytest.mark.parametrize(
    ("version", "runtime", "expected"),
    [((2, 8, 0), "libcudart.so.12", "PyTorch 2.8.0 for CUDA 12"), ((2, 11, 0), "", "PyTorch 2.11.0 without CUDA")],
)
def test_the_wrong_pytorch_is_named(top, tmp_path, monkeypatch, version, runtime, expected):
    header = tmp_path / "torch/include/torch" / ("headeronly" if version > (2, 9) else "csrc/api/include/torch")
    for folder in (header, tmp_path / "torch/lib"):
        folder.mkdir(parents=True)
    parts = zip(("MAJOR", "MINOR", "PATCH"), version, strict=True)
    (header / "version.h").write_text("".join(f"#define TORCH_VERSION_{name} {number}\n" for name, number in parts))
    for name in ("__init__.py", "lib/libtorch_cpu.so", *(["lib/libc10_cuda.so"] if runtime else [])):
        (tmp_path / "torch" / name).write_text(runtime)

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    words = ("needs PyTorch 2.", expected, tmp_path / "torch", "GESSO_TORCH")
    refusal(call(top / "bin/gesso", "--version", status=2), *words)
    source = top / "share/gesso/examples/optimizer-plugin"
    cmake = call("cmake", "-S", source, "-B", tmp_path / "build", "-GNinja", f"-DCMAKE_PREFIX_PATH={top}", status=1)
    assert expected in " ".join(cmake.stderr.split())


def test_without_pytorch_a_variable_names_one(top, monkeypatch):
    monkeypatch.setenv("GESSO_TORCH", package_folder(Path(sys.executable), "torch"))
    monkeypatch.setenv("PYTHONHOME", "/nonexistent")
    assert "SDK 1." in call(top / "bin/gesso", "--version").stdout
    monkeypatch.setenv("GESSO_TORCH", "/nonexistent")
    refusal(call(top / "bin/gesso", "--version", status=2), "/nonexistent, has no PyTorch")
    monkeypatch.delenv("GESSO_TORCH")
    refusal(call(top / "bin/gesso", "--version", status=2), "No python3 with a PyTorch")


def test_a_system_that_is_too_old_is_told_so(top, tmp_path, monkeypatch):
    (tmp_path / "getconf").write_text("#!/bin/sh\necho glibc 2.9\n")
    shutil.copymode(top / "bin/gesso", tmp_path / "getconf")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    refusal(call(top / "bin/gesso", "--version", status=2), "needs glibc 2.3", "has 2.9")

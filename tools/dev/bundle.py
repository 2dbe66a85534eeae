"""Packs what the GPU checks need on a machine that has only PyTorch, transformers, PEFT and CUDA."""

import shutil
import sys
import tempfile
from pathlib import Path

from tools.dev import libraries
from tools.dev.shell import BUILD, HOME, PYTHON, ROOT, DevError, output, run, say

BUNDLE = BUILD / "gpu-bundle.tar.xz"
LARGEST_MIB = 60
PURE_WHEELS = [
    *("diffusers", "importlib_metadata", "zipp", "requests", "urllib3", "charset-normalizer"),
    *("pytest", "pluggy", "iniconfig", "lion-pytorch", "prodigyopt", "schedulefree"),
]
WITHOUT_A_GPU = ("gpu", "mock-plugins", "warps-plugins")  # the folders of what stands in for one
PILLOW_FOR = {"3.12", f"{sys.version_info.major}.{sys.version_info.minor}"}

# The libraries are for Gesso's programs alone. In Python's search path they would replace its own zlib or OpenSSL.
LAUNCHER = """#!/bin/sh
top=$(dirname "$0")/..
LD_LIBRARY_PATH="$top/lib:$top/lib/system:$GESSO_TORCH/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" \\
  exec "$top/libexec/$(basename "$0")" "$@"
"""


def add_programs(top: Path) -> None:
    shutil.copytree(BUILD / "bin", top / "libexec", ignore=shutil.ignore_patterns("gesso-describe"))
    shutil.copytree(BUILD / "lib", top / "lib", ignore=shutil.ignore_patterns(*WITHOUT_A_GPU))
    run("strip", *top.glob("libexec/*"), *top.glob("lib/**/*.so"))
    (top / "bin").mkdir()
    (top / "lib/system").mkdir()
    for program in (top / "libexec").iterdir():
        (top / "bin" / program.name).write_text(LAUNCHER)
        (top / "bin" / program.name).chmod(0o755)
    built = [BUILD / file.relative_to(top) for file in top.glob("lib/**/*.so")]
    for library in libraries.from_system([*BUILD.glob("bin/*"), *built]):
        shutil.copy(library, top / "lib/system")


def add_wheels(folder: Path) -> None:
    versions = dict(
        line.lower().split("==") for line in output(PYTHON, "-m", "pip", "freeze").splitlines() if "==" in line
    )
    wanted = [(name, "3.12", "any") for name in PURE_WHEELS]
    wanted += [("pillow", python, "manylinux_2_28_x86_64") for python in PILLOW_FOR]
    for name, python, platform in wanted:
        kept = HOME / "wheels" / f"{name}-{versions[name]}-{python}"
        if not any(kept.glob("*.whl")):
            target = ["--python-version", python, "--platform", platform]
            run(PYTHON, "-m", "pip", "download", "-q", "--no-deps", *target, "-d", kept, f"{name}=={versions[name]}")
        shutil.copytree(kept, folder, dirs_exist_ok=True)


def pack() -> Path:
    say("Packing the bundle")
    with tempfile.TemporaryDirectory() as work:
        top = Path(work)
        add_programs(top / "build")
        add_wheels(top / "wheels")
        for name in ("bench", "demo", "tests", "tools"):
            shutil.copytree(ROOT / name, top / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", top)
        run(PYTHON, "-m", "tools.photographs", top / "photographs")
        run("tar", "-C", top, "-I", "xz -T0 -6", "-cf", BUNDLE, ".")
    size = BUNDLE.stat().st_size / 2**20
    if size >= LARGEST_MIB:
        raise DevError(f"The bundle has {size:.1f} MiB, and must stay under {LARGEST_MIB}.")
    say(f"{BUNDLE} has {size:.1f} MiB")
    return BUNDLE

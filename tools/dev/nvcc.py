"""Finds an nvcc and a g++ that work together, and installs NVIDIA's compiler into a folder of its own."""

import hashlib
import json
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tools.dev import system, toolchain
from tools.dev.shell import PYTHON, DevError, download, run, say
from tools.dev.toolchain import TorchBuild

ARCHIVES = "https://developer.download.nvidia.com/compute/cuda/redist"
# CUDA's headers can clash with the compiler, with the C++ library's, and with glibc's declarations of cospi and rsqrt.
TRIAL = """#include <cuda_bf16.h>
#include <cmath>
#include <functional>
__global__ void trial(__nv_bfloat16* x) { *x = rsqrtf(*x); }
"""


@dataclass(frozen=True)
class Compiler:
    nvcc: Path
    host: str | None = None  # in place of the default g++


def unpack_archives(version: str, folder: Path, source: str) -> None:
    """CUDA 12's wheels have no nvcc, so it comes from NVIDIA's redistributable archives."""
    manifest = json.loads(download(f"{source}/redistrib_{version}.json"))
    folder.mkdir()
    for component in ("cuda_nvcc", "cuda_cudart", "cuda_cccl"):
        entry = manifest[component]["linux-x86_64"]
        data = download(f"{source}/{entry['relative_path']}")
        if hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise DevError(f"The download of {component} is damaged. Try again.")
        archive = folder.parent / "archive.tar.xz"
        archive.write_bytes(data)
        run("tar", "xf", archive, "--strip-components=1", "-C", folder)


def install(build: TorchBuild, folder: Path, source: str = ARCHIVES) -> None:
    version = ".".join(map(str, build.toolkit))
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        toolkit = Path(work) / "toolkit"
        if build.toolkit[0] >= 13:
            run(
                PYTHON,
                "-m",
                "pip",
                "install",
                "-q",
                "--target",
                work,
                f"cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]=={version}",
            )
            toolkit = Path(work) / f"nvidia/cu{build.toolkit[0]}"
        else:
            unpack_archives(version, toolkit, source)
        (toolkit / "lib64").symlink_to("lib")  # where nvcc looks
        shutil.rmtree(folder, ignore_errors=True)
        toolkit.rename(folder)


def fault_of(compiler: Compiler) -> str:
    """The first error in compiling a small kernel, or nothing."""
    with tempfile.TemporaryDirectory() as work:
        (Path(work) / "trial.cu").write_text(TRIAL)
        host = ["-ccbin", compiler.host] if compiler.host else []
        command = [str(compiler.nvcc), *host, "-std=c++17", "-ptx", "trial.cu"]
        result = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
    errors = [line.strip() for line in result.stderr.splitlines() if "error" in line or "fatal" in line]
    return "" if result.returncode == 0 else next(iter(errors), f"status {result.returncode}")


def with_suitable_host(nvcc: Path) -> Compiler | None:
    compiler = Compiler(nvcc)
    fault = fault_of(compiler)
    if newest := re.search(r"gcc versions later than (\d+)", fault):
        try:
            compiler = Compiler(nvcc, system.first_available([f"g++-{int(newest[1]) - older}" for older in range(3)]))
            fault = fault_of(compiler)
        except DevError as error:
            fault = f"{fault} {error}"
    if fault:
        say(f"{nvcc} cannot compile here: {fault}")
    return None if fault else compiler


def find_working(chosen: toolchain.Toolchain) -> Compiler | None:
    """The machine's nvcc, or else one of Gesso's own, each with the default g++ or an older one."""
    if not chosen.nvcc:
        return None
    own = toolchain.own_nvcc(chosen.torch)
    found = None if chosen.nvcc == own else with_suitable_host(chosen.nvcc)
    try:
        if not found and not own.exists():
            say(f"Installing nvcc {chosen.torch.toolkit[0]}.{chosen.torch.toolkit[1]}")
            install(chosen.torch, own.parents[1])
        found = found or with_suitable_host(own)
    except (DevError, OSError) as error:
        say(f"That failed: {error}")
    if not found:
        say("Gesso is built without its kernels and CUDA graphs, so a GPU will run plain ATen, which is slower.")
    return found

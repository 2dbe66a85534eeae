"""Installs NVIDIA's compiler into a folder of its own."""

import hashlib
import json
import shutil
import tempfile
import urllib.request
from pathlib import Path

from tools.dev.shell import PYTHON, DevError, run
from tools.dev.toolchain import TorchBuild

ARCHIVES = "https://developer.download.nvidia.com/compute/cuda/redist"


def download(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=60) as response:
        return bytes(response.read())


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

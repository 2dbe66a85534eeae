"""Chooses the LibTorch build and the nvcc that suit the driver and the cards."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from tools.dev.shell import HOME, DevError, output

TORCH_VERSION = "2.11.0"
TURING, BLACKWELL = 75, 100
OLDEST_CARD = 50


@dataclass(frozen=True)
class TorchBuild:
    name: str
    toolkit: tuple[int, int, int]
    oldest_driver: int

    @property
    def headers(self) -> str:
        """The wheels with the CUDA headers that PyTorch's own lack, and that NCCL needs where there is no nvcc."""
        return f"cuda-toolkit[{'crt' if self.toolkit[0] >= 13 else 'nvcc'},cccl]=={'.'.join(map(str, self.toolkit))}"


CUDA_13 = TorchBuild("cu130", (13, 0, 2), 580)
CUDA_12 = TorchBuild("cu126", (12, 6, 3), 525)
CUDA_12_BLACKWELL = TorchBuild("cu128", (12, 8, 1), 570)


@dataclass(frozen=True)
class Toolchain:
    torch: TorchBuild
    architectures: tuple[int, ...]
    nvcc: Path | None  # the first to try; Gesso's own may not be installed yet


def find_cards() -> tuple[int, tuple[int, ...]]:
    """The driver's major version, and the cards' compute capabilities. WSL2 keeps nvidia-smi off root's PATH."""
    program = shutil.which("nvidia-smi") or "/usr/lib/wsl/lib/nvidia-smi"
    listing = output(program, "--query-gpu=driver_version,compute_cap", "--format=csv,noheader")
    rows = re.findall(r"^(\d+)\.[\d.]+, *(\d+)\.(\d)\s*$", listing, re.MULTILINE)
    return int(rows[0][0]) if rows else 0, tuple(sorted({int(major + minor) for _, major, minor in rows}))


def choose_torch(driver: int, cards: tuple[int, ...]) -> TorchBuild:
    if not cards:
        return CUDA_13  # it also runs without a GPU
    if min(cards) < OLDEST_CARD:
        raise DevError(
            f"PyTorch {TORCH_VERSION} needs a card of compute capability 5.0 or more, not {min(cards) / 10}."
        )
    if min(cards) >= TURING and driver >= CUDA_13.oldest_driver:
        return CUDA_13
    build = CUDA_12_BLACKWELL if max(cards) >= BLACKWELL else CUDA_12
    if driver < build.oldest_driver:
        raise DevError(
            f"The NVIDIA driver is version {driver}, but this card needs {build.oldest_driver} or later. Update it."
        )
    return build


def suits(nvcc: Path, build: TorchBuild, cards: tuple[int, ...]) -> bool:
    """It must have LibTorch's major version, and know every card."""
    known = output(nvcc, "--list-gpu-code").split()
    return f"release {build.toolkit[0]}." in output(nvcc, "--version") and all(f"sm_{card}" in known for card in cards)


def own_nvcc(build: TorchBuild) -> Path:
    return HOME / f"nvcc-{build.name}/bin/nvcc"


def choose(architectures: tuple[int, ...] = ()) -> Toolchain:
    """The kernels are for `architectures`, as far as the chosen toolkit knows them, or else for the cards present."""
    driver, cards = find_cards()
    build = choose_torch(driver, cards)
    cards = tuple(card for card in architectures if card < BLACKWELL or build != CUDA_12) or cards
    own = own_nvcc(build)
    places = [shutil.which("nvcc"), Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin/nvcc", own]
    for place in places:
        if place and suits(Path(place), build, cards):
            return Toolchain(build, cards, Path(place))
    return Toolchain(build, cards, own if cards else None)

"""Runs programs on the mock GPU of tests/gpu/mock."""

import json
from collections import Counter
from pathlib import Path

from tools.programs import BUILD

FOLDER = BUILD / "lib/mocks/gpu"
IS_BUILT = (FOLDER / "libcuda.so.1").exists()
NOT_BUILT = "the mock GPU is built only with nvcc and a LibTorch for CUDA 13"


def environment(folder: Path, **options: object) -> dict[str, str]:
    """`card` is MOCK_GPU, and any other option is the variable MOCK_GPU_OPTION. The record goes to `folder`."""
    named = {"MOCK_GPU" + ("" if key == "card" else f"_{key.upper()}"): str(value) for key, value in options.items()}
    return named | {
        "LD_PRELOAD": str(FOLDER / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(FOLDER),
        "GESSO_PLUGIN_PATH": str(BUILD / "lib/mocks/mock-plugins"),
        "MOCK_GPU_RECORD": str(folder),
        "TMPDIR": str(folder),
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
    }


def read_record(folder: Path, rank: int = 0) -> Counter[str]:
    """What the last process of that rank which used the GPU has counted."""
    file = folder / f"rank-{rank}.json"
    return Counter(json.loads(file.read_text()) if file.exists() else {})

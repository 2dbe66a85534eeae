"""Runs the programs that are compared."""

import ctypes.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# A child's peak of memory starts at its parent's, so a small process stands between this one and the program.
NOTE_PEAK = """import pathlib, resource, subprocess, sys
status = subprocess.call(sys.argv[2:])
pathlib.Path(sys.argv[1]).write_text(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(status)"""


@dataclass
class Finished:
    printed: str
    log: str
    resident_bytes: int  # at the most
    started: float  # as time.time()
    seconds: float


def run(command: Sequence[Any], environment: dict[str, str] | None = None, status: int = 0) -> Finished:
    with tempfile.NamedTemporaryFile("r") as peak:
        started = time.time()
        result = subprocess.run(
            [sys.executable, "-S", "-c", NOTE_PEAK, peak.name, *map(str, command)],
            capture_output=True,
            text=True,
            env=os.environ | (environment or {}),
            check=False,
        )
        if result.returncode != status:
            raise RuntimeError(f"{' '.join(map(str, command[:3]))} ended with {result.returncode}:\n{result.stderr}")
        return Finished(result.stdout, result.stderr, int(peak.read()) * 1024, started, time.time() - started)


def peer_environment() -> dict[str, str]:
    """The allocator that PyTorch recommends on a CPU, and huge pages, as Gesso's own pool has."""
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
    return {"THP_MEM_ALLOC_ENABLE": "1"} | ({"LD_PRELOAD": tcmalloc} if tcmalloc else {})


def run_peer(module: str, *arguments: Any) -> Finished:
    return run([sys.executable, "-m", module, *arguments], peer_environment())


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def gib(count: float) -> str:
    return f"{count / 2**30:.3f} GiB"

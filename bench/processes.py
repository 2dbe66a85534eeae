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


@dataclass
class Finished:
    printed: str
    resident_bytes: int  # at the most
    started: float  # as time.time()
    seconds: float


def run(command: Sequence[Any], environment: dict[str, str] | None = None) -> Finished:
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as log:
        started = time.time()
        process = subprocess.Popen(
            [*map(str, command)], stdout=printed, stderr=log, env=os.environ | (environment or {})
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        printed.seek(0)
        log.seek(0)
        if process.returncode != 0:
            sys.exit(f"{' '.join(map(str, command[:3]))} failed:\n{log.read()}")
        return Finished(printed.read(), usage.ru_maxrss * 1024, started, time.time() - started)


def run_peer(module: str, *arguments: Any) -> Finished:
    """With the allocator that PyTorch recommends on a CPU, and with huge pages, as Gesso's own pool has."""
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
    return run(
        [sys.executable, "-m", module, *arguments],
        {"THP_MEM_ALLOC_ENABLE": "1"} | ({"LD_PRELOAD": tcmalloc} if tcmalloc else {}),
    )


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def gib(count: float) -> str:
    return f"{count / 2**30:.3f} GiB"

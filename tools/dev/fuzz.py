"""Runs the libFuzzer targets under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.dev import system
from tools.dev.build import CCACHE
from tools.dev.shell import BUILD, CORES, PYTHON, ROOT, DevError, run, say

TARGETS = sorted(file.stem for file in (ROOT / "tests/fuzz").glob("*.cpp"))
FOLDER = BUILD / "fuzz"
FLAGS = "-g1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -w"


def survives(target: str, seconds: int) -> bool:
    """The limit on memory is the one that the manual promises for bad input."""
    log = FOLDER / f"{target}.log"
    options = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1024", f"-artifact_prefix={FOLDER}/"]
    with log.open("w") as output, tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        command: list[str | Path] = [FOLDER / f"bin/fuzz-{target}", *options, FOLDER / "corpus" / target]
        environment = os.environ | {"TMPDIR": scratch, "ASAN_OPTIONS": "quarantine_size_mb=64"}
        status = subprocess.run(command, stderr=output, env=environment, check=False).returncode
    say(f"{target}: {f'failed; see {log}' if status else log.read_text(errors='replace').splitlines()[-1]}")
    return status == 0


def fuzz(targets: Sequence[str], seconds: int) -> None:
    if unknown := set(targets) - set(TARGETS):
        raise DevError(f"There is no target called {unknown.pop()}. The targets are: {', '.join(TARGETS)}.")
    system.install(["clang-19", "libclang-rt-19-dev"])
    settings = {
        "GESSO_FUZZ": "ON",
        "GESSO_NVCC": "OFF",
        "GESSO_TORCH": next(ROOT.glob(".venv/lib/python*/site-packages/torch")),
        "CMAKE_CXX_COMPILER": "clang++-19",
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CXX_FLAGS": FLAGS,
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    run("cmake", "-S", ROOT, "-B", FOLDER, "-G", "Ninja", "--log-level=WARNING", *options, env=CCACHE)
    programs = [f"fuzz-{target}" for target in targets] or ["fuzzers"]
    run("cmake", "--build", FOLDER, "--target", *programs, "--parallel", str(CORES), env=CCACHE)
    (FOLDER / "corpus").mkdir(exist_ok=True)
    run(PYTHON, ROOT / "tests/fuzz/seeds.py", FOLDER / "corpus")
    with ThreadPoolExecutor(CORES) as pool:
        results = list(pool.map(lambda target: survives(target, seconds), targets or TARGETS))
    if not all(results):
        raise DevError(f"{results.count(False)} of the targets failed.")

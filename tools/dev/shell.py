"""Where things are, and how to run programs."""

import os
import shlex
import subprocess
import sys
import urllib.request
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PYTHON = ROOT / ".venv/bin/python"
# Outside the checkout, so that every clone shares the environments, the compilers and the caches.
HOME = Path(
    os.environ.get("GESSO_DEV_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gesso"
)
CORES = len(os.sched_getaffinity(0))


class DevError(Exception):
    """A message for the developer, which needs no traceback."""


def say(text: str) -> None:
    print(f"==> {text}", file=sys.stderr, flush=True)


def run(*command: str | Path, env: Mapping[str, str] | None = None, cwd: Path = ROOT) -> None:
    status = subprocess.run(command, env={**os.environ, **(env or {})}, cwd=cwd, check=False).returncode
    if status != 0:
        raise DevError(f"`{shlex.join(map(str, command))[:200]}` failed with status {status}.")


def output(*command: str | Path) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def download(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=60) as response:
        return bytes(response.read())


def is_current(stamp: Path, contents: str) -> bool:
    return stamp.exists() and stamp.read_text() == contents

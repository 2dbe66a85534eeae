"""Runs the GPU checks from a bundle. Nothing here builds, installs or uses the network."""

import subprocess
import tempfile
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tools.dev.libraries import require_self_contained
from tools.dev.shell import DevError, output, run, say

# Each part takes under ten minutes. {python} and {device} are filled in.
PYTEST = ["{python}", "-m", "pytest"]
BENCH = ["{python}", "-m", "bench", "--device", "{device}", "--turns", "1"]
PARTS = {
    "ops": ["build/bin/gesso-unit-tests", "--test-suite=ops"],
    "allocator": ["build/bin/gesso-unit-tests", "--test-suite=allocator", "--no-skip"],
    "doctor": ["build/bin/gesso", "doctor", "--device", "{device}"],
    "parity": [*PYTEST, "tests/test_parity.py"],
    "sampling": [*PYTEST, "tests/test_sample.py"],
    "optimizers": [*PYTEST, "tests/test_optimizers.py"],
    "strategies": [*PYTEST, "tests/test_strategies.py"],
    "memory": [*PYTEST, "tests/test_memory.py"],
    "plugins": [*PYTEST, "tests/test_conformance.py"],
    "distributed": [*PYTEST, "tests/test_distributed.py"],
    "demo": ["env", "GESSO_NO_FALLBACK=1", "{python}", "-m", "demo.run", "--device", "{device}"],
    "tasks": [*PYTEST, "tests/test_editing.py", "tests/test_embeddings.py", "tests/test_task_objectives.py"],
    "control": [*PYTEST, "tests/test_control_unet.py", "tests/test_control_transformers.py"],
    **{
        f"bench-{part}": [*BENCH, part]
        for part in (
            "sdxl",
            "sd3",
            "flux1",
            "flux2",
            "sd15",
            "z-image",
            "krea2",
            "anima",
            "qwen-image",
            "job",
            "optimizer",
            "fsdp",
        )
    },
}


def package_folder(python: Path, name: str) -> str:
    return output(
        python, "-c", f"import importlib.util as u; print(u.find_spec('{name}').submodule_search_locations[0])"
    ).strip()


def unpack_wheels(top: Path, python: Path) -> None:
    """The pure ones always, so that diffusers is the pinned one. Pillow only where the machine has none."""
    tag = output(python, "-c", "import sys; print('cp%d%d' % sys.version_info[:2])").strip()
    needs_pillow = not package_folder(python, "PIL")
    for wheel in (top / "wheels").iterdir():
        if wheel.name.endswith("none-any.whl") or (needs_pillow and f"-{tag}-" in wheel.name):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(top / "site")


def check(bundle: Path, parts: Sequence[str], device: str, python: Path) -> None:
    torch = package_folder(python, "torch")
    if not torch:
        raise DevError(f"{python} has no PyTorch. Run ./dev gpu with the Python that has it first on PATH.")
    if device != "cpu" and not output(python, "-c", "import torch; torch.cuda.init(); print(1)"):
        raise DevError("PyTorch finds no GPU here. To rehearse the checks on the CPU, add --device cpu.")

    failed = []
    with tempfile.TemporaryDirectory() as work:
        top = Path(work)
        run("tar", "-C", top, "-xf", bundle)
        unpack_wheels(top, python)
        binaries = [*top.glob("build/libexec/*"), *top.glob("build/lib/gesso/**/*.so")]
        require_self_contained(binaries, [top / "build/lib", top / "build/lib/system"], Path(torch))
        settings = [
            f"GESSO_TORCH={torch}",
            f"GESSO_TEST_DEVICE={device}",
            f"PYTHONPATH={top}:{top}/site",
            "HF_HUB_OFFLINE=1",
        ]
        for part in parts:
            say(f"{part} on {device}")
            start = time.monotonic()
            command = [word.format(python=python, device=device) for word in PARTS[part]]
            status = subprocess.run(["env", "PYTHONUNBUFFERED=1", *settings, *command], cwd=top, check=False).returncode
            say(f"{part} {'failed' if status else 'passed'} in {time.monotonic() - start:.0f} s")
            if status:
                failed.append(part)
    if failed:
        raise DevError(f"These parts failed: {', '.join(failed)}.")

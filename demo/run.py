"""Teaches the miniature model a neon style with a LoRA, and draws the same prompts before and after."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image

from demo.pictures import HELD_OUT
from demo.sheets import draw, make_sheet
from tools import mock_gpu
from tools.programs import GESSO, ROOT, set_flags

WORK = ROOT / "runs/demo"
CONFIG = ROOT / "demo/gesso.toml"


def before_and_after(adapter: Path, device: str) -> Image.Image:
    prompts = [f"a {colour} {shape}" for colour, shape in HELD_OUT]

    def row(*options: str | Path) -> list[Image.Image]:
        return [draw(prompt, seed, "--device", device, *options) for seed, prompt in enumerate(prompts)]

    return make_sheet(prompts, {"before": row(), "after": row("--adapter", adapter)})


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    where.add_argument("--mock-gpu", action="store_true", help="run the CUDA path on the tests' mock, with no fallback")
    args = parser.parse_args()
    if args.mock_gpu and not mock_gpu.IS_BUILT:
        parser.error(mock_gpu.NOT_BUILT)
    WORK.mkdir(parents=True, exist_ok=True)
    if args.mock_gpu:
        os.environ.update(mock_gpu.environment(WORK), GESSO_NO_FALLBACK="1")
    device = "cuda" if args.mock_gpu else args.device

    start = time.monotonic()
    places = set_flags({"output.dir": WORK / "run", "cache.dir": WORK / "cache", "train.device": device})
    training = subprocess.run(
        [GESSO, "train", "--new", CONFIG, *places], stdout=subprocess.PIPE, text=True, check=False
    )
    if training.returncode != 0:
        sys.exit(training.returncode)
    adapter = Path(training.stdout.splitlines()[0])
    before_and_after(adapter, device).save(WORK / "before-after.png")
    print(f"\nTrained {adapter} and sampled it in {time.monotonic() - start:.0f} s.")
    print(f"Before and after: {WORK / 'before-after.png'}")


if __name__ == "__main__":
    main()

"""Teaches the miniature model a neon style with a LoRA, and draws the same prompts before and after."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from demo.pictures import HELD_OUT, SIDE
from tools import mock_gpu
from tools.programs import GESSO, ROOT, set_flags

WORK = ROOT / "runs/demo"
CONFIG = ROOT / "demo/gesso.toml"
TILE, MARGIN, GAP = 3 * SIDE, 90, 8


def draw(prompt: str, seed: int, *options: str | Path) -> Image.Image:
    file = WORK / "sample.png"
    command: list[str | Path] = [
        GESSO,
        "sample",
        "--config",
        CONFIG,
        "--prompt",
        prompt,
        "--seed",
        str(seed),
        "--out",
        file,
    ]
    result = subprocess.run([*command, *options], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    picture = Image.open(file).resize((TILE, TILE), Image.Resampling.LANCZOS)
    file.unlink()
    return picture


def make_sheet(adapter: Path, device: str) -> Image.Image:
    pitch = TILE + GAP
    sheet = Image.new("RGB", (MARGIN + len(HELD_OUT) * pitch, 40 + 2 * pitch), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(18)
    rows: dict[str, list[str | Path]] = {"before": [], "after": ["--adapter", adapter]}
    for column, (colour, shape) in enumerate(HELD_OUT):
        prompt, left = f"a {colour} {shape}", MARGIN + column * pitch
        pen.text((left + TILE // 2, 20), prompt, "black", font, anchor="mm")
        for row, options in enumerate(rows.values()):
            sheet.paste(draw(prompt, column, "--device", device, *options), (left, 40 + row * pitch))
    for row, label in enumerate(rows):
        pen.text((MARGIN // 2, 40 + row * pitch + TILE // 2), label, "black", font, anchor="mm")
    return sheet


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
    make_sheet(adapter, device).save(WORK / "before-after.png")
    print(f"\nTrained {adapter} and sampled it in {time.monotonic() - start:.0f} s.")
    print(f"Before and after: {WORK / 'before-after.png'}")


if __name__ == "__main__":
    main()

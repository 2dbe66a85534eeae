"""Teaches the miniature model a neon style with a LoRA, and draws the same prompts before and after."""

import functools
import shutil
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from demo import pictures
from tools.programs import GESSO, ROOT

WORK = ROOT / "runs/demo"
# The training pictures have none of these, so the sheet shows a style that was learnt, not pictures that were copied.
HELD_OUT = [("red", "circle"), ("blue", "triangle"), ("green", "cross"), ("yellow", "square"), ("purple", "triangle")]
TILE, MARGIN, GAP = 3 * pictures.SIDE, 90, 8


def draw(prompt: str, seed: int, *options: str | Path) -> Image.Image:
    file = WORK / "sample.png"
    command: list[str | Path] = [
        GESSO,
        "sample",
        "--config",
        WORK / "gesso.toml",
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


def make_sheet(adapter: Path) -> Image.Image:
    pitch = TILE + GAP
    sheet = Image.new("RGB", (MARGIN + len(HELD_OUT) * pitch, 40 + 2 * pitch), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(18)
    rows: dict[str, list[str | Path]] = {"before": [], "after": ["--adapter", adapter]}
    for column, (colour, shape) in enumerate(HELD_OUT):
        prompt, left = f"a {colour} {shape}", MARGIN + column * pitch
        pen.text((left + TILE // 2, 20), prompt, "black", font, anchor="mm")
        for row, options in enumerate(rows.values()):
            sheet.paste(draw(prompt, column, *options), (left, 40 + row * pitch))
    for row, label in enumerate(rows):
        pen.text((MARGIN // 2, 40 + row * pitch + TILE // 2), label, "black", font, anchor="mm")
    return sheet


def main() -> None:
    start = time.monotonic()
    taught = [subject for subject in pictures.SUBJECTS if subject not in HELD_OUT]
    steady = functools.partial(pictures.neon, spread=0.3)  # thin lines in varied places would need a longer run
    pictures.write_dataset(WORK / "neon", steady, "a {colour} {shape}", taught * 8)
    config = shutil.copy(ROOT / "demo/gesso.toml", WORK)
    training = subprocess.run([GESSO, "train", "--new", config], stdout=subprocess.PIPE, text=True, check=False)
    if training.returncode != 0:
        sys.exit(training.returncode)
    adapter = Path(training.stdout.splitlines()[0])
    make_sheet(adapter).save(WORK / "before-after.png")
    print(f"\nTrained {adapter} and sampled it in {time.monotonic() - start:.0f} s.")
    print(f"Before and after: {WORK / 'before-after.png'}")


if __name__ == "__main__":
    main()

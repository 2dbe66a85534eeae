"""Teaches the miniature model a neon style with a LoRA, and draws the same prompts before and after."""

import subprocess
import sys
import time
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from demo.pictures import HELD_OUT, SIDE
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
    places = set_flags({"output.dir": WORK / "run", "cache.dir": WORK / "cache"})
    training = subprocess.run(
        [GESSO, "train", "--new", CONFIG, *places], stdout=subprocess.PIPE, text=True, check=False
    )
    if training.returncode != 0:
        sys.exit(training.returncode)
    adapter = Path(training.stdout.splitlines()[0])
    make_sheet(adapter).save(WORK / "before-after.png")
    print(f"\nTrained {adapter} and sampled it in {time.monotonic() - start:.0f} s.")
    print(f"Before and after: {WORK / 'before-after.png'}")


if __name__ == "__main__":
    main()

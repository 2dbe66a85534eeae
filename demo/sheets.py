"""Samples from the miniature model, and labelled sheets of them."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from demo.pictures import SIDE
from tools.programs import GESSO, ROOT

MODEL = ROOT / "demo/model"
TILE, MARGIN, GAP, HEADING = 3 * SIDE, 90, 8, 40


def gesso(*words: str | Path) -> str:
    """What it prints. It ends this program if it fails."""
    result = subprocess.run([GESSO, *words], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return result.stdout


def draw(prompt: str, seed: int, *options: str | Path) -> Image.Image:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "sample.png")
        gesso("sample", "--model", MODEL, "--prompt", prompt, "--seed", str(seed), "--out", file, *options)
        return Image.open(file).copy()


def make_sheet(titles: Sequence[str], rows: dict[str, list[Image.Image]]) -> Image.Image:
    pitch = TILE + GAP
    sheet = Image.new("RGB", (MARGIN + len(titles) * pitch, HEADING + len(rows) * pitch), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(18)
    for column, title in enumerate(titles):
        pen.text((MARGIN + column * pitch + TILE // 2, HEADING // 2), title, "black", font, anchor="mm")
    for row, (label, pictures) in enumerate(rows.items()):
        top = HEADING + row * pitch
        pen.text((MARGIN // 2, top + TILE // 2), label, "black", font, anchor="mm")
        for column, picture in enumerate(pictures):
            sheet.paste(picture.resize((TILE, TILE), Image.Resampling.LANCZOS), (MARGIN + column * pitch, top))
    return sheet

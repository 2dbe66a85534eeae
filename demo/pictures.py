"""Draws the images that the miniature model learns from. Run as a program, it draws demo/neon again."""

import functools
import math
import random
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image, ImageChops, ImageDraw, ImageFilter

Colour = tuple[int, int, int]
Painter = Callable[[str, Colour, random.Random], Image.Image]

SIDE = 64
CANVAS = 4 * SIDE  # drawn large and then shrunk, for smooth edges
PAPER = (245, 241, 232)
NIGHT = (14, 12, 34)
COLOURS = {
    "red": (235, 50, 50),
    "green": (40, 190, 80),
    "blue": (50, 110, 245),
    "yellow": (245, 205, 30),
    "purple": (175, 70, 225),
}
SHAPES = ("circle", "square", "triangle", "cross")
SUBJECTS = [(colour, shape) for colour in COLOURS for shape in SHAPES]
# demo/neon has none of these, so the demo shows a style that was learnt, not images that were copied.
HELD_OUT = [("red", "circle"), ("blue", "triangle"), ("green", "cross"), ("yellow", "square"), ("purple", "triangle")]


def corners(shape: str) -> list[tuple[float, float]]:
    if shape == "square":
        return [(-0.85, -0.85), (0.85, -0.85), (0.85, 0.85), (-0.85, 0.85)]
    if shape == "triangle":
        return [(0, -1), (1.1, 0.9), (-1.1, 0.9)]
    if shape == "cross":
        arm = [(-0.36, -1.05), (0.36, -1.05), (0.36, -0.36)]
        return [*arm, *((-y, x) for x, y in arm), *((-x, -y) for x, y in arm), *((y, -x) for x, y in arm)]
    return [(math.cos(i * math.tau / 60), math.sin(i * math.tau / 60)) for i in range(60)]


def outline(shape: str, rng: random.Random, spread: float = 1) -> list[tuple[float, float]]:
    radius = CANVAS * (0.3 + spread * rng.uniform(-0.04, 0.04))
    left, top = (CANVAS * (0.5 + spread * rng.uniform(-0.07, 0.07)) for _ in range(2))
    return [(left + radius * x, top + radius * y) for x, y in corners(shape)]


def flat(shape: str, colour: Colour, rng: random.Random, ground: Colour = PAPER) -> Image.Image:
    """A filled shape on paper: all that the base model's denoiser has seen."""
    canvas = Image.new("RGB", (CANVAS, CANVAS), ground)
    ImageDraw.Draw(canvas).polygon(outline(shape, rng), fill=colour)
    return canvas.reduce(CANVAS // SIDE)


def neon(shape: str, colour: Colour, rng: random.Random, ground: Colour = NIGHT, spread: float = 1) -> Image.Image:
    """A glowing outline at night: what the demo teaches."""
    points = outline(shape, rng, spread)
    tube = Image.new("RGB", (CANVAS, CANVAS))
    ImageDraw.Draw(tube).line(points + points[:2], fill=colour, width=18, joint="curve")
    lit = ImageChops.screen(tube, tube.filter(ImageFilter.GaussianBlur(14)))
    return ImageChops.screen(Image.new("RGB", tube.size, ground), lit).reduce(CANVAS // SIDE)


def write_dataset(folder: Path, painter: Painter, caption: str, subjects: Iterable[tuple[str, str]]) -> None:
    """Writes an image for each subject, and a table of captions. `caption` may use {colour} and {shape}."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    rows = ["file_name\ttext\n"]
    for index, (colour, shape) in enumerate(subjects):
        painter(shape, COLOURS[colour], rng).save(folder / f"{index:04}.png", optimize=True)
        rows.append(f"{index:04}.png\t{caption.format(colour=colour, shape=shape)}\n")
    (folder / "captions.tsv").write_text("".join(rows))


if __name__ == "__main__":
    taught = [subject for subject in SUBJECTS if subject not in HELD_OUT]
    steady = functools.partial(neon, spread=0.3)  # thin lines in varied places would need a longer run
    write_dataset(Path(__file__).with_name("neon"), steady, "a {colour} {shape}", taught * 8)

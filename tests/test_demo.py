"""The bundled miniature model."""

import random

import numpy as np
import pytest
from PIL import Image
from support import MINIATURE, call

from demo import pictures
from tools.programs import GESSO


def test_it_is_small():
    assert sum(file.stat().st_size for file in MINIATURE.rglob("*") if file.is_file()) <= 5_000_000


def silhouette(picture):
    """Where the picture differs from the paper, cropped to that and scaled to a square; and its mean colour there."""
    pixels = np.asarray(picture, dtype=int)
    mask = np.abs(pixels - pictures.PAPER).sum(axis=2) > 120
    outline = Image.fromarray(mask)
    return np.asarray(outline.crop(outline.getbbox()).resize((32, 32))), pixels[mask].mean(axis=0)


@pytest.mark.parametrize(("colour", "shape"), list(zip(pictures.COLOURS, [*pictures.SHAPES, "circle"], strict=True)))
def test_it_draws_what_the_prompt_says(tmp_path, colour, shape):
    call(GESSO, "sample", "--model", MINIATURE, "--prompt", f"a {colour} {shape}", "--out", tmp_path / "out.png")
    mask, mean = silhouette(Image.open(tmp_path / "out.png"))
    templates = {name: silhouette(pictures.flat(name, (0, 0, 0), random.Random(0)))[0] for name in pictures.SHAPES}
    assert min(templates, key=lambda name: (templates[name] != mask).sum()) == shape
    assert min(pictures.COLOURS, key=lambda name: np.abs(mean - pictures.COLOURS[name]).sum()) == colour

"""Teaches the miniature model an edit, a ControlNet, a preference and a slider, and measures what each has learned."""

import argparse
import random
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from demo.pictures import CANVAS, COLOURS, PAPER, SHAPES, SIDE, SUBJECTS, Colour, corners
from demo.sheets import draw, gesso, make_sheet
from tools.programs import ROOT, read_metrics, set_flags

WORK = ROOT / "runs/tasks"
UNSEEN = "cross"  # by the edit
BLACK, WHITE = (0, 0, 0), (255, 255, 255)


@dataclass
class Place:
    """As shares of the side."""

    left: float
    top: float
    radius: float


@dataclass
class Outcome:
    sheet: Image.Image
    words: str
    learned: bool


def anywhere(rng: random.Random) -> Place:
    """The base model has only seen large shapes near the centre."""
    return Place(rng.uniform(0.27, 0.73), rng.uniform(0.27, 0.73), rng.uniform(0.18, 0.24))


def paint(shape: str, place: Place, colour: Colour, ground: Colour = PAPER) -> Image.Image:
    canvas = Image.new("RGB", (CANVAS, CANVAS), ground)
    points = [
        (CANVAS * (place.left + place.radius * x), CANVAS * (place.top + place.radius * y)) for x, y in corners(shape)
    ]
    ImageDraw.Draw(canvas).polygon(points, fill=colour)
    return canvas.reduce(CANVAS // SIDE)


def covered(picture: Image.Image, ground: Colour = PAPER) -> Any:
    return np.abs(np.asarray(picture, dtype=int) - ground).sum(2) > 100


def overlap(first: Any, second: Any) -> float:
    """Intersection over union."""
    return float((first & second).sum() / (first | second).sum())


def colour_of(picture: Image.Image) -> Any:
    return np.median(np.asarray(picture)[covered(picture)], axis=0)


def nearest_colour(picture: Image.Image) -> str:
    return min(COLOURS, key=lambda name: np.abs(colour_of(picture) - COLOURS[name]).sum())


def save(picture: Image.Image, file: Path, caption: str | None = None) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    picture.save(file)
    if caption is not None:
        file.with_suffix(".txt").write_text(caption)
    return file


def train(folder: Path, settings: dict[str, Any], device: str) -> str:
    """With the demo's config. Returns the first export."""
    own = {"data.0.path": folder / "images", "output.dir": folder / "run", "cache.dir": folder / "cache"}
    own_run = {"sample.prompts": [], "output.save_every": 10000, "train.device": device}
    return gesso("train", ROOT / "demo/gesso.toml", *set_flags(own | own_run | settings)).splitlines()[0]


def edit(folder: Path, device: str) -> Outcome:
    rng, names = random.Random(0), list(COLOURS)
    for number in range(900):
        shape, place = rng.choice([one for one in SHAPES if one != UNSEEN]), anywhere(rng)
        before, after = rng.sample(names, 2)
        save(paint(shape, place, COLOURS[before]), folder / f"before/{number}.png")
        save(paint(shape, place, COLOURS[after]), folder / f"images/{number}.png", after)
    adapter = train(folder, {"data.0.inputs": [folder / "before"], "adapter.targets": ["all"]}, device)
    given = [paint(UNSEEN, anywhere(rng), COLOURS[name]) for name in names[2:] + names[:2]]
    drawn = [
        draw(name, seed, "--device", device, "--adapter", adapter, "--image", save(given[seed], folder / "given.png"))
        for seed, name in enumerate(names)
    ]
    right = sum(nearest_colour(picture) == name for picture, name in zip(drawn, names, strict=True))
    least = min(overlap(covered(one), covered(other)) for one, other in zip(given, drawn, strict=True))
    return Outcome(
        make_sheet([f"edit: {name}" for name in names], {"given": given, "edited": drawn}),
        f"{right} of {len(names)} crosses, which it never saw, take the colour; "
        f"the least overlap with the given one is {least:.2f}",
        right == len(names) and least > 0.7,
    )


def control(folder: Path, device: str) -> Outcome:
    rng = random.Random(1)
    for number in range(600):
        (colour, shape), place = rng.choice(SUBJECTS), anywhere(rng)
        save(paint(shape, place, WHITE, BLACK), folder / f"control/{number}.png")
        save(paint(shape, place, COLOURS[colour]), folder / f"images/{number}.png", f"a {colour} {shape}")
    settings = {"adapter.name": "controlnet", "data.0.inputs": [folder / "control"], "optimizer.lr": 1e-3}
    network = train(folder, settings | {"train.steps": 500}, device)
    subjects = rng.sample(SUBJECTS, 5)
    prompts = [f"a {colour} {shape}" for colour, shape in subjects]
    given = [paint(shape, anywhere(rng), WHITE, BLACK) for _, shape in subjects]
    drawn = [
        draw(
            prompt,
            seed,
            "--device",
            device,
            "--controlnet",
            network,
            "--image",
            save(given[seed], folder / "given.png"),
        )
        for seed, prompt in enumerate(prompts)
    ]
    least = min(overlap(covered(one, BLACK), covered(other)) for one, other in zip(given, drawn, strict=True))
    return Outcome(
        make_sheet(prompts, {"control": given, "drawn": drawn}),
        f"the least overlap with a new control is {least:.2f}",
        least > 0.7,
    )


def write_central(folder: Path, radii: dict[str, float]) -> None:
    """Every subject, at a size for each subfolder."""
    for number, (colour, shape) in enumerate(SUBJECTS * 4):
        shift = (number % 7 - 3) / 100
        for name, radius in radii.items():
            picture = paint(shape, Place(0.5 + shift, 0.5 - shift, radius), COLOURS[colour])
            save(picture, folder / f"{name}/{number}.png", f"a {colour} {shape}")


def preference(folder: Path, device: str) -> Outcome:
    write_central(folder, {"images": 0.26, "worse": 0.34})
    settings = {"objective.name": "dpo", "objective.beta": 300, "data.0.rejected": folder / "worse"}
    adapter = train(folder, settings | {"train.steps": 150, "optimizer.lr": 1e-4}, device)
    margins = [line["objective"]["margin"] for line in read_metrics(folder / "run")]
    first, middle, last = (float(np.mean(third)) for third in np.array_split(margins, 3))
    prompts = [f"a {colour} {shape}" for colour, shape in SUBJECTS[::5] + SUBJECTS[3:4]]
    rows = {
        label: [
            draw(prompt, seed, "--device", device, "--adapter", f"{adapter}:{strength}")
            for seed, prompt in enumerate(prompts)
        ]
        for label, strength in (("before", 0), ("DPO:\nsmaller", 1))
    }
    before, after = (float(np.mean([covered(picture).mean() for picture in row])) for row in rows.values())
    return Outcome(
        make_sheet(prompts, rows),
        f"the mean margin is {first:.3f}, {middle:.3f} and {last:.3f} in the run's thirds; "
        f"shapes cover {after:.0%} of an image, from {before:.0%}",
        0 < first < middle < last and after < before,
    )


def slider(folder: Path, device: str) -> Outcome:
    write_central(folder, {"images": 0.3})
    ends = {"objective.positive": "a red circle", "objective.negative": "a blue circle", "objective.scale": 0.5}
    settings = {"objective.name": "slider", "objective.target": "a purple circle", "train.batch_size": 4}
    adapter = train(folder, ends | settings | {"train.steps": 150, "optimizer.lr": 1e-3}, device)
    strengths = [-1, -0.5, 0, 0.5, 1]
    drawn = [draw("a purple circle", 0, "--device", device, "--adapter", f"{adapter}:{one}") for one in strengths]
    redness = [int(colour_of(picture)[0] - colour_of(picture)[2]) for picture in drawn]
    return Outcome(
        make_sheet([f"strength {one}" for one in strengths], {"blue\nto red": drawn}),
        f"red less blue is {', '.join(map(str, redness))} from strength -1 to 1",
        redness == sorted(redness) and min(redness[2] - redness[0], redness[4] - redness[2]) > 40,
    )


TASKS: dict[str, Callable[[Path, str], Outcome]] = {
    "edit": edit,
    "controlnet": control,
    "dpo": preference,
    "slider": slider,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev tasks", description=__doc__)
    parser.add_argument("--only", choices=TASKS, action="append", help="all by default")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    args = parser.parse_args()
    outcomes = []
    for name in args.only or TASKS:
        start = time.monotonic()
        shutil.rmtree(WORK / name, ignore_errors=True)
        outcomes.append(outcome := TASKS[name](WORK / name, args.device))
        verdict = "learned" if outcome.learned else "NOT LEARNED"
        print(f"{name}, {verdict} in {time.monotonic() - start:.0f} s: {outcome.words}", flush=True)
    sheets = [np.asarray(outcome.sheet) for outcome in outcomes]
    print(f"The sheet: {save(Image.fromarray(np.vstack(sheets)), WORK / 'sheet.png')}")
    sys.exit(0 if all(outcome.learned for outcome in outcomes) else 1)


if __name__ == "__main__":
    main()

"""A list of resolutions, and square crops."""

import tomllib
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from support import column, results
from tasks import add_partners

LIST = {"data.0.resolution": [64, 32, 48], "train.epochs": 1}
SQUARES = {"data.0.buckets": False}


def buckets(plan):
    return {(bucket["width"], bucket["height"]): bucket["samples"] for bucket in plan["buckets"]}


def only_pictures(project, *sizes):
    for file in project.photos.iterdir():
        file.unlink()
    for number, size in enumerate(sizes):
        project.add_picture(f"{number}.png", Image.new("RGB", size, (number, 0, 0)))


def test_a_list_trains_as_one_dataset_for_each_resolution_does(project):
    add_partners(project, "before", size=(40, 160))  # a reference with a bucket of its own
    add_partners(project, "masks")
    table = {"path": "photos", "inputs": ["before"], "masks": "masks", "crop": "random", "flip": True}
    run = {"train.epochs": 1, "train.batch_size": 2, "cache.variants": 2}
    apart = project.train(run | {f"data.{i}": table | {"resolution": side} for i, side in enumerate((32, 48))})
    listed = project.train(run | {"data.0": table | {"resolution": [48, 32]}, "output.dir": "listed"})
    assert results(listed) == results(apart)
    assert set(Counter(name for names in column(listed, "samples") for name in names).values()) == {2}


def test_held_out_images_stay_out_at_every_resolution_and_are_measured_at_the_highest(project):
    still = {"data.0.holdout": 2, "optimizer.name": "sgd", "optimizer.lr": 1e-20, "train.epochs": 1}
    alone = project.train(still | {"output.dir": "alone"})
    listed = project.train(still | LIST)
    assert len(alone) == 4
    assert Counter(names[0] for names in column(listed, "samples")) == {line["samples"][0]: 3 for line in alone}
    assert listed[-1]["holdout_loss"] == pytest.approx(alone[-1]["holdout_loss"], rel=1e-6)


def test_the_plan_counts_and_names_each_file_once(project):
    add_partners(project.with_one_picture(), "class")
    for number in range(3):
        project.add_picture(f"{number}.png", Image.new("RGB", (80, 80), (number, 0, 0)))
    (project.photos / "stray.txt").write_text("no image has it")
    regular = {"path": "class", "regularize": True, "resolution": [32, 64], "captions": {"missing": "empty"}}
    plan = project.plan(LIST | {"data.0.holdout": 1, "data.0.repeats": 2, "data.1": regular})
    assert (plan["pictures"], plan["held_out"], plan["regularization"], plan["missing_captions"]) == (5, 1, 1, 1)
    assert plan["samples"] == plan["updates"] == 2 * (3 * 3 * 2)
    assert len(plan["excluded"]) == 1


def test_a_cut_caption_and_a_damaged_file_are_reported_once(project):
    project.with_one_picture().add_picture("long.png", Image.new("RGB", (80, 80)), b"word " * 600)
    said = project.gesso("cache", settings=LIST).stderr
    assert "text_encoder reads 77 tokens, which cuts 1 caption:" in said
    assert said.count("long.png") == 2  # for each of the text encoders
    (project.photos / "coffee.png").write_bytes((project.photos / "coffee.png").read_bytes()[:5000])
    assert project.refuses("1 problem", settings=LIST).count("coffee.png") == 1


def test_without_upscale_a_small_image_keeps_its_share_and_is_cached_once(project):
    only_pictures(project, (32, 32), (64, 64))
    settings = LIST | {"data.0.upscale": False}
    assert buckets(project.plan(settings)) == {(32, 32): 4, (48, 48): 1, (64, 64): 1}
    project.gesso("cache", settings=settings)
    project.gesso("cache", settings=settings | {"data.0.resolution": 32, "cache.dir": "lowest"})
    entries, lowest = ({file.name for file in (project.folder / name).rglob("*.*")} for name in ("cache", "lowest"))
    assert lowest < entries
    assert len(entries - lowest) == 2


def test_a_run_saves_its_list_resumes_exactly_and_notices_another(project):
    steps = {"data.0.resolution": [48, 32.0], "train.steps": 4}
    whole = project.train(steps | {"output.dir": "whole"})
    project.train(steps | {"train.steps": 2})
    assert repr(tomllib.loads((project.run / "config.toml").read_text())["data"][0]["resolution"]) == "[32, 48]"
    assert results(project.train(steps | {"data.0.resolution": [32, 48]})) == results(whole)
    said = project.gesso("train", settings={"data.0.resolution": [32, 64], "train.steps": 5}).stderr
    assert "data.0.resolution was [32,48] and is now [32,64]" in said


def test_without_buckets_every_image_is_its_middle_square(project):
    pixels = np.random.default_rng(0).integers(0, 256, (64, 128, 3), dtype=np.uint8)
    only_pictures(project)
    project.add_picture("a.png", Image.fromarray(pixels))
    cropped = project.train(SQUARES | {"train.steps": 1, "output.dir": "cropped"})
    project.add_picture("a.png", Image.fromarray(pixels[:, 32:96]))
    assert results(cropped) == results(project.train({"train.steps": 1}))


def test_squares_have_each_resolution_or_fit_inside_a_small_image(project):
    only_pictures(project, (300, 70), (50, 200))
    assert buckets(project.plan(LIST | SQUARES)) == {(32, 32): 2, (48, 48): 2, (64, 64): 2}
    assert buckets(project.plan(SQUARES | {"data.0.upscale": False})) == {(48, 48): 1, (64, 64): 1}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[]", "has 0 entries"),
        (str(list(range(64, 97))), "from 1 to 32"),
        ("[64, 64]", "not a width and a height"),
        ("[64, 47.5]", "has 47.5, but each entry should be a whole number from 8 to 8192"),
        ("[[64], 32]", "has [64]"),
        ("64,32", "a list of those in [brackets]"),
    ],
)
def test_a_bad_list_is_refused(project, text, words):
    project.refuses("data.0.resolution", words, words=("plan", "--set", f"data.0.resolution={text}"))

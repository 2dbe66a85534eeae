"""Which pictures a run takes: held-out ones, other trainers' side files, kohya's folders and minimum sizes."""

import math
import os
import random
import shutil
from collections import Counter

import pytest
from PIL import Image
from support import column

EPOCH = {"train.epochs": 1}


def plain(number, size=(64, 64)):
    return Image.new("RGB", size, (number, 0, 0))


def reasons(project, settings=None):
    return {file["path"].split("/photos/")[1]: file["reason"] for file in project.plan(settings)["excluded"]}


def counts(project, settings):
    return Counter((use["name"], use["caption"]) for use in project.uses(EPOCH | settings))


@pytest.fixture
def empty(project):
    for file in project.photos.iterdir():
        file.unlink()
    return project


@pytest.mark.parametrize("seed", range(6))
def test_no_held_out_picture_reaches_an_update(empty, seed):
    """Each picture's caption is its number, under every name."""
    chance = random.Random(seed)
    pool = [empty.add_picture(f"{n}.png", plain(n), str(n).encode()) for n in range(12)]
    tables, reached = [], []
    for index in range(chance.randint(2, 4)):
        folder = empty.folder / f"table-{index}"
        if tables and chance.random() < 0.3:
            folder.symlink_to("table-0")
            numbers = reached[0]
        else:
            numbers = chance.sample(range(12), 9)
            numbers += chance.choices(numbers, k=3)
            for place, number in enumerate(numbers):
                file = folder / chance.choice(["", "sub", "3_thrice"]) / f"{chance.random()}-{place}.png"
                file.parent.mkdir(parents=True, exist_ok=True)
                chance.choice([shutil.copy, os.link, os.symlink])(pool[number], file)
                file.with_suffix(".txt").write_text(str(number))
        reached.append(numbers)
        tables.append(
            {
                "path": folder.name,
                "resolution": chance.choice([32, 48, 64]),
                "repeats": chance.randint(1, 3),
                "holdout": chance.choice([0, 1, 2, 0.25]),
            }
        )
    chance.choice(tables)["holdout"] = 2
    settings = {f"data.{index}": table for index, table in enumerate(tables)} | {"train.epochs": 2, "train.seed": seed}

    trained = {int(use["caption"]) for use in empty.uses(settings)}
    held = set().union(*reached) - trained
    assert empty.plan(settings)["held_out"] == len(held)
    wanted = [3 if table["holdout"] == 0.25 else table["holdout"] for table in tables]
    assert all(len(held & set(numbers)) >= count for numbers, count in zip(reached, wanted, strict=True))
    assert len(held) <= sum(wanted)


def test_a_second_resolution_holds_out_the_same_pictures_and_measures_them_once(project):
    still = {"data.0.holdout": 2, "optimizer.name": "sgd", "optimizer.lr": 1e-20} | EPOCH
    alone = project.train(still | {"output.dir": "alone"})
    twice = project.train(still | {"data.1": {"path": "photos", "resolution": 32, "holdout": 2}})
    assert Counter(names[0] for names in column(twice, "samples")) == {line["samples"][0]: 2 for line in alone}
    assert twice[-1]["holdout_loss"] == pytest.approx(alone[-1]["holdout_loss"], rel=1e-6)


def test_copies_leave_nothing_to_train_on(empty):
    for name in "abc":
        empty.add_picture(f"{name}.png", plain(0))
    empty.refuses("copies count once", settings={"data.0.holdout": 1})


def test_side_pictures_are_excluded_with_their_reasons(empty):
    trained = ["a.png", "b.jpg", "b_mask.png", "masks/venice.png", "set/images/c.png", "no extension"]
    for name in trained:
        empty.add_picture(name, plain(1), b"" if name in ("a.png", "b_mask.png") else None, format="PNG")
    sides = {
        "a-condlabel.png": "OneTrainer",
        "a-masklabel.png": "a mask",
        "a.mask": "a mask",
        "a.depth": "a side file",
        "a.png.bak": "a side file",
        "_controls/a.depth.jpg": "ai-toolkit",
        "set/_controls/c.line.jpg": "ai-toolkit",
        "a_mask.png": "give it a caption",
        "masks/a.png": "give it a caption",
        "set/conditioning_images/c.png": "give it a caption",
        "cutouts/d.png": "masks of data.1",
    }
    for name in sides:
        empty.add_picture(name, plain(2), None, format="PNG")
    empty.add_picture("../more/d.png", plain(3))
    settings = {"data.0.captions.missing": "empty", "data.1": {"path": "more", "masks": "photos/cutouts"}}
    assert sorted(name for name, _ in counts(empty, settings)) == sorted([*map(os.path.basename, trained), "d.png"])
    found = reasons(empty, settings)
    assert set(found) == set(sides)
    assert all(words in found[name] for name, words in sides.items())


def test_numbered_subfolders_are_read_as_kohya_reads_them(empty):
    """It takes int() of a name up to its first underscore, the rest as the caption, and looks no deeper."""
    folders = {"3_red_fox": (3, "red_fox"), "2": (2, ""), "1001_trip": (1001, "trip"), "+04 _x": (4, "x")}
    folders |= {"１２_wide": (12, "wide"), "1_": (1, "")}
    for index, folder in enumerate(folders):
        empty.add_picture(f"{folder}/{index}.png", plain(index), None)
    passed_over = ["top.png", "3_red_fox/rejects/a.png", "3_red_fox/5_in/b.png", "more/5_deep/c.png", "0_off/d.png"]
    passed_over += ["-2_less/e.png", "2x_y/f.png", "_5/g.png", "2/h.gif", "2/i.tiff"]
    for name in passed_over:
        empty.add_picture(name, plain(9), None)
    (empty.photos / "more/metadata.jsonl").write_text("no table")
    (empty.photos / "5_again").symlink_to("3_red_fox")
    empty.add_picture("2/own.BMP", plain(8), b"its own")
    settings = {"data.0.subfolders": "numbered"}
    expected = {(f"{index}.png", caption): repeats for index, (repeats, caption) in enumerate(folders.values())}
    assert counts(empty, settings) == expected | {("0.png", "again"): 5, ("own.BMP", "its own"): 2}
    assert set(reasons(empty, settings)) > set(passed_over)
    assert counts(empty, settings | {"data.0.path": "photos/+04 _x"}) == {("3.png", "+04 _x"): 1}


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        ({"data.0.min_side": 50}, {"50x50", "50x51"}),
        ({"data.0.min_resolution": 50}, {"50x50", "50x51", "25x100", "49x200"}),
        ({"data.0.min_resolution": math.sqrt(50 * 51)}, {"50x51", "49x200"}),
    ],
)
def test_a_picture_of_exactly_the_minimum_size_is_kept(empty, setting, kept):
    for size in ((50, 50), (50, 51), (25, 100), (49, 200), (49, 51)):
        name = "{}x{}".format(*size)
        empty.add_picture(f"{name}.png", plain(0, size), name.encode() if name in kept else None)
    assert {caption for _, caption in counts(empty, setting)} == kept

"""Folders that go with a dataset's images, and the images of sample prompts. The miniature model takes references."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import Project, results
from tasks import add_copies, add_partners

from tools.reference.dumps import read_updates

EDIT = {"data.0.inputs": ["before"]}
CONTROL = EDIT | {"adapter.name": "controlnet"}


def test_an_input_of_the_same_shape_shares_the_crop_and_the_flip(standin, tmp_path):
    project = Project(tmp_path, standin("flux2-klein-base-4b"))  # whose latents are not drawn
    add_copies(project, "before")
    settings = EDIT | {"data.0.crop": "random", "data.0.flip": True, "train.steps": 18}
    batches = [batch for [batch] in read_updates(project.probe("batches", settings))]
    assert {use["mirrored"] for use in project.uses(settings)} == {False, True}
    assert len({tuple(use["cut"]) for use in project.uses(settings)}) > 3
    for batch in batches:
        assert batch["image.0"].equal(batch["latents"])


def test_names_match_whatever_the_extension_the_scale_and_the_folder(project):
    before = add_partners(project, "before")
    plain = project.train(EDIT | {"output.dir": "plain"})
    Image.open(before / "coffee.png").save(before / "coffee.TIFF")
    (before / "coffee.png").unlink()
    (before / "chelsea.png").rename(before / "chelsea_0000.png")
    (before / "rocket.txt").write_text("a caption that is not read")
    (before / "Thumbs.db").touch()
    shutil.move(before, project.photos / "before")
    settings = {"data.0.inputs": "photos/before"}
    assert results(project.train(settings)) == results(plain)
    assert project.plan(settings)["excluded"] == []


def test_references_of_other_shapes_get_their_own_buckets_and_micro_batches(project):
    for file in project.photos.iterdir():
        file.unlink()
    (project.folder / "before").mkdir()
    sizes = {"a_0": (200, 50), "a_1": (80, 80), "b": (80, 80), "c": (80, 80), "d_2": (50, 200), "d_10": (80, 80)}
    for name, size in sizes.items():
        project.add_picture(f"{name[0]}.png", Image.new("RGB", (100, 100), "red"))
        Image.new("RGB", size, "blue").save(project.folder / f"before/{name}.png")
    [batches] = read_updates(project.probe("batches", EDIT | {"train.batch_size": 4, "train.steps": 1}))
    shapes = {
        tuple(sorted(batch["pictures"].tolist())): [
            x.shape[2:] for name, x in sorted(batch.items()) if "pixels" in name
        ]
        for batch in batches
    }
    assert shapes == {(0,): [(32, 128), (64, 64)], (1, 2): [(64, 64)], (3,): [(128, 32), (64, 64)]}


def test_all_missing_and_unfit_partners_are_listed_before_the_start(project):
    before = add_partners(project, "before")
    (before / "coffee.png").unlink()
    Image.new("RGB", (64, 640)).save(before / "rocket.png")
    (before / "chelsea.png").write_bytes((before / "chelsea.png").read_bytes()[:2000])
    shutil.copy(before / "astronaut.png", before / "astronaut.jpg")
    shutil.copy(before / "astronaut.png", before / "stray.png")
    expected = [
        "4 problems",
        f"coffee.png: it has no input image. Save one as {before / 'coffee.png'}",
        "rocket.png: it is 64x640, which is not the shape of its image (640x427)",
        f"{before / 'chelsea.png'}: ",
        "astronaut.jpg has the same name",
    ]
    project.refuses(*expected, settings=CONTROL)
    assert not project.run.exists()
    plan = project.plan(CONTROL | {"data.0.damaged": "exclude"})
    assert (plan["pictures"], plan["with_inputs"]) == (2, 2)
    assert {"path": str(before / "stray.png"), "reason": "no image of data.0 has its name"} in plan["excluded"]


@pytest.mark.parametrize(
    ("images", "partners", "lacking"),
    [
        (["a/cat", "cat"], ["cat"], ["a/cat"]),
        (["cat", "z/cat"], ["cat"], ["z/cat"]),
        (["a/cat", "b/cat"], ["cat"], ["a/cat", "b/cat"]),
        (["cat", "cat_1"], ["cat_1"], ["cat"]),
        (["cat", "z/cat_1"], ["cat_1"], ["cat"]),
        (["a/cat", "a/cat_1"], ["a/cat_1"], ["a/cat"]),
        (["a/cat", "b/dog", "dog"], ["cat_0", "cat_1", "b/dog", "dog"], []),
    ],
)
def test_no_image_takes_the_partner_of_another(project, images, partners, lacking):
    project.with_one_picture()
    before = add_partners(project, "before")
    for shade, name in enumerate(images):
        project.add_picture(f"{name}.png", Image.new("RGB", (64, 64), (shade, 0, 0)))
    for name in partners:
        (before / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (64, 64), "blue").save(before / f"{name}.png")
    plan = project.plan(EDIT | {"data.0.damaged": "exclude"})
    left_out = [file["path"] for file in plan["excluded"] if "no input image" in file["reason"]]
    assert left_out == [str(project.photos / f"{name}.png") for name in lacking]
    assert plan["with_inputs"] == 1 + len(images) - len(lacking)


def test_a_changed_input_is_encoded_again_and_noticed(project):
    before = add_partners(project, "before")
    project.train(EDIT)
    ImageOps.flip(Image.open(before / "coffee.png")).save(before / "coffee.png")
    assert "(1 new file)" in project.gesso("cache", settings=EDIT).stdout
    assert "have changed since the checkpoint" in project.gesso("train", settings=EDIT | {"train.steps": 5}).stderr


def test_inputs_are_cached_on_demand_too_and_survive_pruning(project):
    add_partners(project, "before")
    settings = EDIT | {"data.0.crop": "random", "output.save_every": 2, "data.0.holdout": 1}
    ahead = project.train(settings | {"output.dir": "ahead"})
    assert "Deleted 0 files" in project.gesso("cache", "--prune", settings=settings).stdout
    assert results(project.train(settings | {"cache.fill": "on_demand", "cache.dir": "other"})) == results(ahead)


def test_a_prompts_images_reach_the_runs_samples_and_its_own_config(project):
    add_partners(project, "before")
    prompts = [{"prompt": "a red circle", "images": ["before/coffee.png"]}, "a red circle"]
    project.train(EDIT | {"sample.prompts": prompts, "sample.steps": 2, "output.dtype": "fp32"})
    edited, plain = (Image.open(project.run / f"samples/cat-000004-{number}.png").copy() for number in (1, 2))
    assert edited.width > edited.height
    assert plain.size == (64, 64)
    words = "--adapter", "run/exports/cat-000004.safetensors", "--image", "before/coffee.png", "--steps", 2
    project.gesso("sample", "--config", "run/config.toml", "--prompt", "a red circle", "--out", "own.png", *words)
    assert np.array_equal(Image.open(project.folder / "own.png"), edited)
    project.gesso("train", "run/config.toml", settings={"train.steps": 5})


@pytest.mark.parametrize(
    ("release", "settings", "words"),
    [
        ("z-image", EDIT, ["data.0.inputs", "Z-Image", "takes no input image"]),
        ("sdxl-base", EDIT, ["data.0.inputs", "SDXL takes no input image"]),
        ("z-image", CONTROL, ["z-image has no controlnet"]),
        ("sd1.5", EDIT | {"adapter.name": "t2i_adapter"}, ["sd15 has no t2i_adapter"]),
        ("flux1-dev", {"adapter.name": "controlnet"}, ["with a controlnet takes 1 input image", "data.0.inputs"]),
        ("flux1-dev", CONTROL | {"data.0.inputs": ["before", "before"]}, ["2 folders"]),
        ("flux1-dev", {"data.0.inpaint_masks": "before"}, ["FLUX.1 dev is not an inpainting model"]),
        ("flux1-dev", EDIT | {"data.0.input_dropout": 0.05}, ["input_dropout", "FLUX.1 dev"]),
        ("flux1-dev", {"data.0.inputs": ["nowhere"]}, ["nowhere", "not a folder"]),
        ("flux1-dev", {"data.0.inputs": [3]}, ["a list of paths"]),
        ("flux1-dev", EDIT | {"output.dir": "before/run"}, ["inside data.0.inputs"]),
        ("flux1-dev", {"sample.prompts": [{"prompt": "a", "images": "x.png"}]}, ["x.png is not a file"]),
        ("flux1-dev", {"sample.prompts": [{"prompt": "a", "images": "gesso.toml"}]}, ["gesso.toml: "]),
        ("flux1-dev", {"sample.prompts": [{"prompt": "a", "mask": "x.png"}]}, ["not an inpainting model"]),
        ("flux1-dev", CONTROL | {"sample.prompts": ["a"]}, ["the sample has 0", "--image"]),
        ("flux1-dev", CONTROL | {"adapter.init_from": "nowhere"}, ["nowhere does not exist"]),
    ],
)
def test_a_task_that_a_family_cannot_do_is_refused_by_the_plan(standin, tmp_path, release, settings, words):
    project = Project(tmp_path, standin(release)).with_one_picture()
    add_partners(project, "before")
    project.refuses(*words, settings=settings, words=("plan",))

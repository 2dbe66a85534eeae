"""What gesso init chooses, and the warnings about choices that seldom are meant."""

import shutil
import tomllib

import pytest
from PIL import Image
from support import Project
from tasks import add_partners

from tools.photographs import CAPTIONS
from tools.standin.fill import write_fill

FULL = {"adapter.name": "none"}
TOKENS = {"model.max_tokens": 16}


def init(project, settings=None):
    """Replaces the project's config. Gives that, and what was printed."""
    project.config.unlink()
    result = project.gesso("init", "--model", project.model, "--data", "photos", settings=settings)
    return tomllib.loads(project.config.read_text()), result.stderr


def add_pictures(project, count):
    for number in range(count):
        project.add_picture(f"{number}.png", Image.new("RGB", (64, 64), (number, 0, 0)))


def test_a_few_images_get_a_short_run_without_holdout_and_a_prompt_from_their_captions(project):
    config, _ = init(project)
    assert (config["adapter"], config["optimizer"]["lr"]) == ({"name": "lora", "rank": 16}, 1e-4)
    assert (config["train"]["steps"], config["output"]) == (600, {"dir": "runs/photos", "save_every": 100})
    assert config["data"] == [{"path": "photos", "resolution": 64, "holdout": 0}]
    assert config["memory"] == {"quantize": "auto"}
    [prompt] = config["sample"]["prompts"]
    assert prompt in CAPTIONS.values()


@pytest.mark.parametrize(("count", "steps", "every", "holdout"), [(20, 2000, 250, 2), (200, 4000, 500, 10)])
def test_more_images_get_a_longer_run_and_a_holdout(project, count, steps, every, holdout):
    add_pictures(project.with_one_picture(), count - 1)
    shutil.copy(project.photos / "0.png", project.photos / "a copy without a caption.png")
    (project.photos / "damaged.png").write_bytes((project.photos / "0.png").read_bytes()[:60])
    config, _ = init(project)
    found = config["train"]["steps"], config["output"]["save_every"], config["data"][0]["holdout"]
    assert found == (steps, every, holdout)


def test_an_empty_folder_still_gets_a_config(project):
    shutil.rmtree(project.photos)
    project.photos.mkdir()
    config, _ = init(project)
    assert (config["train"]["steps"], config["sample"]["prompts"]) == (500, [])


def test_what_the_user_sets_is_kept_and_the_rest_follows_it(project):
    caption = 'a "cat" \\ # [x]\tü'
    (project.with_one_picture().photos / "coffee.txt").write_text(caption)
    stated = {"train.epochs": 90, "optimizer.name": "prodigy", "adapter.rank": 3, "data.0.captions.shuffle": True}
    config, _ = init(project, stated | {"data.0.trigger": "ohwx"})
    assert config["train"] == {"epochs": 90, "batch_size": 1}
    assert (config["optimizer"], config["adapter"]["rank"]) == ({"name": "prodigy"}, 3)
    assert (config["data"][0]["captions"], config["output"]["save_every"]) == ({"shuffle": True}, 10)
    [prompt] = config["sample"]["prompts"]
    assert prompt.startswith("ohwx")
    assert prompt.split()[1:] == caption.split()
    assert project.plan()["updates"] == 90


def test_a_full_fine_tune_gets_a_tenth_of_the_rate_and_no_warning(project):
    config, _ = init(project, FULL)
    assert (config["adapter"], config["optimizer"]["lr"], "memory" in config) == ({"name": "none"}, 1e-5, False)
    assert "fine-tune" not in project.gesso("plan").stderr


@pytest.mark.parametrize(
    ("release", "settings", "rank", "rate"),
    [
        ("krea2-raw", {}, 32, 1e-4),
        ("anima", {}, 16, 3e-5),
        ("sd1.5", {"objective.name": "lcm"}, 64, 1e-4),
        ("sd1.5", {"adapter.name": "frozen", "embeddings.0.token": "<a>", "data.0.trigger": "<a>"}, None, 5e-4),
    ],
)
def test_families_and_tasks_have_their_own_values(standin, tmp_path, release, settings, rank, rate):
    project = Project(tmp_path, standin(release)).with_one_picture()
    config, _ = init(project, settings | {"data.0.resolution": 64})
    assert (config["adapter"].get("rank"), config["optimizer"]["lr"]) == (rank, rate)
    if settings:
        assert project.plan()["updates"] == config["train"]["steps"]


def test_a_model_that_needs_inputs_asks_for_them_and_then_samples_with_them(standin, tmp_path):
    project = Project(tmp_path, standin("sd1.5")).with_one_picture()
    settings = {"adapter.name": "controlnet", "data.0.resolution": 64}
    config, printed = init(project, settings)
    assert (config["data"][0]["inputs"], config["sample"]["prompts"]) == ([], [])
    assert "data.0.inputs is still to be filled in" in printed

    add_partners(project, "edges")
    config, _ = init(project, settings | {"data.0.inputs": ["edges"]})
    assert config["sample"]["prompts"] == [{"prompt": CAPTIONS["coffee.png"], "images": ["edges/coffee.png"]}]
    assert (config["optimizer"]["lr"], project.plan()["updates"]) == (1e-5, 10000)


def test_an_inpainting_model_samples_with_one_of_its_masks(standin, tmp_path):
    project = Project(tmp_path, write_fill(standin("flux1-dev"), tmp_path / "fill")).with_one_picture()
    add_partners(project, "masks")
    config, _ = init(project, TOKENS | {"data.0.inpaint_masks": "masks", "data.0.resolution": 64})
    [prompt] = config["sample"]["prompts"]
    assert (prompt["images"], prompt["mask"]) == (["photos/coffee.png"], "masks/coffee.png")
    project.plan()


@pytest.mark.covering(release=["z-image-turbo", "z-image"])
@pytest.mark.parametrize(
    "release",
    ["flux1-schnell", "flux2-klein-4b", "z-image-turbo", "krea2-turbo", "flux2-klein-base-4b", "z-image", "sdxl-base"],
)
def test_a_step_distilled_model_gets_a_warning(standin, tmp_path, release):
    project = Project(tmp_path, standin(release)).with_one_picture()
    is_distilled = release.endswith(("schnell", "turbo", "klein-4b"))
    assert ("is step-distilled" in project.gesso("plan").stderr) == is_distilled


def test_a_helper_or_an_objective_that_follows_the_base_model_ends_that_warning(standin, tmp_path):
    project = Project(tmp_path, standin("flux1-schnell")).with_one_picture()
    project.train(TOKENS | {"train.steps": 1, "output.dir": "first"})
    assert "adapter.helper" in (tmp_path / "first/train.log").read_text()
    slider = {"objective.name": "slider", "objective.positive": "old", "objective.negative": "young"}
    for settings in (slider, {"adapter.helper": "first/exports/cat-000001.safetensors"}):
        assert "is step-distilled" not in project.gesso("plan", settings=TOKENS | settings).stderr


@pytest.mark.parametrize(
    ("settings", "warns"),
    [(FULL, True), (FULL | {"optimizer.lr": 5e-5}, False), (FULL | {"optimizer.name": "prodigy"}, False), ({}, False)],
)
def test_an_adapters_rate_gets_a_warning_in_a_full_fine_tune(project, settings, warns):
    warning = "optimizer.lr is 0.0001, which is high for a full fine-tune"
    printed = project.gesso("plan", settings=settings).stderr
    assert (warning in printed, "full fine-tune" in printed) == (warns, warns)

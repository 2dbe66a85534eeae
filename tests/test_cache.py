"""The cache of encoded pictures and captions."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors.numpy import load_file, save_file
from support import column, results

from tools.programs import read_metrics

VARIED = {"data.0.crop": "random", "data.0.flip": True, "data.0.captions.shuffle": True, "train.steps": 12}


def entries(project):
    return set(project.folder.glob("cache/**/*.safetensors"))


def test_the_cache_follows_content(project):
    def made(settings=None):
        return int(
            project.gesso("cache", settings={"model.max_tokens": 64} | (settings or {}))
            .stdout.split("(")[-1]
            .split()[0]
        )

    model = project.own_model()
    assert made() == 18
    for suffix in (".png", ".txt"):
        shutil.move(project.photos / f"coffee{suffix}", project.photos / f"renamed{suffix}")
    assert made() == 0
    (project.photos / "rocket.txt").write_text("a red circle")
    assert made() == 2
    ImageOps.mirror(Image.open(project.photos / "chelsea.png")).save(project.photos / "chelsea.png")
    assert made() == 1
    assert made({"data.0.resolution": 32}) == 6

    file = model / "vae/diffusion_pytorch_model.safetensors"
    weights = {name: tensor.copy() for name, tensor in load_file(file).items()}
    weights["encoder.conv_out.bias"][0] += 1
    save_file(weights, file)
    assert made() == 6


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_damaged_entries_are_made_again(project, damage):
    expected = column(project.train({"output.dir": "first"}), "loss")
    for entry in project.folder.glob("cache/**/*.safetensors"):
        entry.write_bytes(damage(entry.read_bytes()))
    assert column(project.train(), "loss") == expected


def test_a_cache_that_is_deleted_in_the_middle_of_a_run_is_made_again(project):
    settings = {"train.steps": 100}
    unbroken = project.train(settings | {"output.dir": "unbroken"})
    with project.start(settings) as process:
        project.wait_for_step(process, 3)
        (project.folder / "cache").rename(project.folder / "gone")
    assert process.returncode == 0
    assert "missing or damaged" in (project.run / "train.log").read_text()
    assert results(read_metrics(project.run)) == results(unbroken)


def test_filling_on_demand_encodes_less_and_changes_no_bit(project):
    settings = VARIED | {"output.save_every": 5}
    on_demand = project.train(settings | {"cache.fill": "on_demand", "output.dir": "other"})
    few = entries(project)
    assert results(project.train(settings)) == results(on_demand)
    assert len(entries(project)) > len(few) + 12


def test_pruning_leaves_what_the_config_uses_and_what_is_not_gessos(project):
    project.gesso("cache")
    used = entries(project)
    project.gesso("cache", settings={"data.0.resolution": 32})
    (mine := next(iter(used)).with_name("mine.safetensors")).touch()
    printed = project.gesso("cache", "--prune").stdout
    assert "Deleted 6 files" in printed
    assert "0 new files" in printed
    assert entries(project) == used | {mine}


def test_each_latent_stays_with_its_caption_and_is_drawn_afresh(project):
    for file in project.photos.iterdir():
        file.unlink()
    colours = sorted(["red", "green", "blue", "yellow", "purple", "white", "black", "orange"])
    for colour in colours:
        project.add_picture(f"{colour}.png", Image.new("RGB", (64, 64), colour), colour.encode())
    dump = load_file(project.probe("batches", {"train.epochs": 2, "train.batch_size": 4}))
    drawn = {colour: [] for colour in colours}
    for step in range(1, 5):
        batch = {name: dump[f"updates/{step}/0/{name}"] for name in ("pictures", "latents", "text_encoder.pooled")}
        for index, latents, pooled in zip(*batch.values(), strict=True):
            nearest = min(colours, key=lambda colour: np.abs(dump[f"pictures/{colour}.png/mean"][0] - latents).sum())
            assert nearest == colours[index]
            assert np.array_equal(pooled, dump[f"pictures/{nearest}.png/text_encoder.pooled"][0])
            drawn[nearest].append(latents)
    assert not any(np.array_equal(*pair) for pair in drawn.values())


def test_random_crops_and_flips_are_those_that_pillow_makes(project):
    wide = Image.open(project.with_one_picture().photos / "coffee.png").resize((84, 48))
    wide.save(project.photos / "coffee.png")
    settings = VARIED | {"cache.variants": 4, "train.steps": 30}
    framings = {(use["cut"][0], use["mirrored"]) for use in project.uses(settings)}
    assert len(framings) == 4
    assert len({left for left, _ in framings}) > 2
    assert {mirrored for _, mirrored in framings} == {False, True}
    project.gesso("cache", settings=settings)

    (project.photos / "coffee.png").unlink()
    cached = [load_file(file).get("mean") for file in entries(project)]
    for left, mirrored in framings:
        crop = wide.crop((left, 0, left + 80, 48))
        project.add_picture(f"{left}-{mirrored}.png", ImageOps.mirror(crop) if mirrored else crop)
    dump = load_file(project.probe("batches", {"cache.dir": "other"}))
    expected = {value.tobytes() for name, value in dump.items() if name.endswith(".png/mean")}
    assert {mean.tobytes() for mean in cached if mean is not None} == expected


def test_a_latent_that_is_not_finite_is_never_cached_and_the_picture_is_not_blamed(project):
    file = project.own_model() / "vae/diffusion_pytorch_model.safetensors"
    weights = {name: tensor.copy() for name, tensor in load_file(file).items()}
    weights["encoder.conv_out.bias"][0] = np.inf
    save_file(weights, file)
    project.refuses("not finite", "The fault is in its weights")
    assert not entries(project)

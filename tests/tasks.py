"""What the tests of editing, control, embeddings and the other tasks share."""

import json
import shutil

import pytest
import torch
from parity import LIMIT, TOKENS, UPDATE
from PIL import Image, ImageOps
from safetensors.torch import load_file
from support import column, relative_error, results

from tools.reference import trained
from tools.reference.dumps import read_updates

ONE_STEP = {key: value for key, value in UPDATE.items() if not key.startswith("adapter.")}


def add_partners(project, folder, size=None, change=ImageOps.invert):
    """For each photograph, a PNG of its name that `change` makes of it, and that has its size unless one is given."""
    place = project.folder / folder
    place.mkdir()
    for file in sorted(project.photos.iterdir()):
        if file.suffix != ".txt":
            picture = change(Image.open(file).convert("RGB"))
            (picture.resize(size) if size else picture).save(place / f"{file.stem}.png", compress_level=1)
    return place


def add_copies(project, folder):
    """The files themselves, since a JPEG is shrunk as it is decoded and a PNG of it is not."""
    shutil.copytree(project.photos, project.folder / folder)


def usual_losses(reference, captions):
    """For `check_losses`: each image's mean squared error."""
    return lambda batch: torch.sub(*reference.predict(batch, TOKENS, captions)).square().mean((1, 2, 3))


def check_losses(dump, twins, losses):
    """`losses` gives each image's loss in a micro-batch of the dump. `twins` are the reference's trained tensors."""
    tensors, passes = load_file(dump), read_updates(dump)[0]
    images, total = sum(len(batch["time"]) for batch in passes), 0
    for batch in passes:
        loss = losses(batch).sum() / images
        loss.backward()
        total += loss.detach()
    assert relative_error(tensors["loss"], total) < LIMIT
    expected = trained.gradients_of(twins)
    assert {name.removeprefix("gradients/") for name in tensors if name.startswith("gradients/")} == expected.keys()
    # Some gradients are zero but for rounding: softmax ignores a key's bias, and a norm the bias before it.
    rounding = 1e-7 * torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert rounding > 0
    for name, gradient in expected.items():
        ours = tensors[f"gradients/{name}"].view_as(gradient)
        assert max(ours.norm(), gradient.norm()) < rounding or relative_error(ours, gradient) < LIMIT, name


def check_run(project, settings, resolution=256):
    """The run goes on from its middle bit for bit, and takes what its plan says. At that resolution the tensors that
    are counted outweigh the libraries' scratch space."""
    settings = {"data.0.flip": True, "memory.recompute": "none"} | settings
    settings |= {"train.steps": 4, "output.save_every": 2, "output.export_every": 4, "sample.prompts": []}
    unbroken = project.train(settings | {"output.dir": "unbroken"})
    middle = project.folder / "unbroken/checkpoints/step-000002"
    resumed = project.train(settings | {"output.dir": "resumed"}, "--from", middle)
    assert results(resumed) == results(unbroken[2:])
    weights = "checkpoints/step-000004/weights.safetensors"
    assert (project.folder / "resumed" / weights).read_bytes() == (project.folder / "unbroken" / weights).read_bytes()

    one = project.folder / "one"
    one.mkdir()
    for file in project.photos.glob("coffee.*"):
        shutil.copy(file, one)
    large = {"data.0.path": one, "data.0.resolution": resolution, "data.0.flip": False, "train.steps": 2}
    peak = max(column(project.train(settings | large | {"train.device": "cpu", "output.dir": "large"}), "peak_bytes"))
    assert json.loads((project.folder / "large/plan.json").read_text())["peak_bytes"] == pytest.approx(peak, rel=0.05)

"""What the tests of SD 1.5's and SDXL's tasks with input images share."""

import json

import diffusers
from parity import TOKENS
from PIL import Image
from support import read_tensors
from tasks import check_losses

from tools.photographs import source_folder
from tools.reference import trained
from tools.reference.dumps import under
from tools.reference.families import Sd15, Sdxl

UNETS = ["sd1.5", "sdxl-base"]
WITH_INPUTS = {"data.0.inputs": ["before"]}
WEIGHTS = "diffusion_pytorch_model.safetensors"


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def reference_of(model, pipeline=diffusers.DiffusionPipeline, **parts):
    loaded = pipeline.from_pretrained(model, **parts)
    reference = (Sdxl if "XL" in type(loaded).__name__ else Sd15)(loaded)
    trained.freeze(reference)
    return reference


def input_image(folder):
    """It has the samples' size."""
    image = Image.open(source_folder() / "coffee.png").resize((96, 64))
    image.save(folder / "input.png")
    return image, folder / "input.png"


def check_step(project, settings, reference, twins_of, arguments_of):
    """With gradient checkpointing and without. `arguments_of` gets a micro-batch and the UNet's arguments, and returns
    those that the task gives it. Returns the dump."""

    def losses(batch):
        with reference.denoiser.register_forward_pre_hook(
            lambda _, given, named: arguments_of(batch, given, named), with_kwargs=True
        ):
            prediction, target = reference.predict(batch, TOKENS)
        return (prediction - target).square().mean((1, 2, 3))

    twins = None
    for recompute in ("all", "none"):
        dump = project.probe("gradients", settings | {"memory.recompute": recompute})
        twins = twins or twins_of(under(read_tensors(dump), "weights"))
        for [parameter] in twins.values():
            parameter.grad = None
        check_losses(dump, twins, losses)
    return dump

"""The inpainting and InstructPix2Pix models of SD 1.5 and SDXL, against diffusers."""

import json
import shutil

import pytest
import torch
from parity import ALPHA, RANK, UPDATE, assert_same, difference, our_picture, their_picture
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from support import PROBE, Project, call, read_tensors, release_data
from tasks import ONE_STEP, add_partners, check_run
from unet_tasks import UNETS, WEIGHTS, WITH_INPUTS, change_json, check_step, input_image, reference_of

from tools.reference import trained
from tools.reference.dumps import read_updates
from tools.standin.hollow import read_shapes

CHANNELS = {"Inpaint": 9, "InstructPix2Pix": 8}
WHOLE = {"adapter.name": "none"}


def with_input(model, folder, task):
    """A copy of a text-to-image model, with random weights for the task's channels."""
    model = shutil.copytree(model, folder / "model")
    tensors = read_tensors(model / "unet" / WEIGHTS)
    shape = len(tensors["conv_in.weight"]), CHANNELS[task], 3, 3
    tensors["conv_in.weight"] = 0.2 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    save_file(tensors, model / "unet" / WEIGHTS)
    change_json(model / "unet/config.json", in_channels=CHANNELS[task])
    name = json.loads((model / "model_index.json").read_text())["_class_name"]
    change_json(model / "model_index.json", _class_name=name.replace("Pipeline", f"{task}Pipeline"))
    return model


def inputs_of(task, folder):
    """Gesso's flags, and the pipeline's arguments."""
    image, file = input_image(folder)
    if task != "Inpaint":
        return ["--image", file], {"image": image}
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).ellipse((21, 10, 75, 50), fill=255)
    mask.save(folder / "mask.png")
    return ["--image", file, "--mask", folder / "mask.png"], {"image": image, "mask_image": mask, "strength": 1.0}


def check_picture(model, folder, task, export=None, settings=None, **options):
    flags, arguments = inputs_of(task, folder)
    reference = reference_of(export or model)
    assert task in type(reference.pipeline).__name__
    picture = our_picture(model, folder, *flags, settings=settings)
    assert_same(picture, their_picture(reference, **arguments, **options))
    return picture


def twins_in(reference, settings):
    if settings.get("adapter.name") == "none":
        reference.denoiser.requires_grad_()
    else:
        trained.add_lora(reference, RANK, ALPHA)
    return lambda weights: trained.twins_of(reference, weights)


@pytest.mark.covering
@pytest.mark.parametrize("settings", [UPDATE, ONE_STEP | WHOLE], ids=["lora", "none"])
@pytest.mark.parametrize("release", UNETS)
def test_inpainting_loss_and_gradients(standin, tmp_path, release, settings):
    project = Project(tmp_path, with_input(standin(release), tmp_path, "Inpaint"))
    reference = reference_of(project.model)

    def arguments_of(batch, given, named):
        mask = batch["image.mask"]
        extra = reference.pipeline.prepare_mask_latents(
            mask, batch["image.0"], len(mask), *mask.shape[2:], torch.float32, "cpu", None, False
        )
        return (torch.cat([given[0], *extra], 1), *given[1:]), named

    dump = check_step(project, settings, reference, twins_in(reference, settings), arguments_of)
    draws = []
    for batch in read_updates(dump)[0]:
        assert not (batch["pixels.0"] * batch["image.mask"]).any()
        mean, deviation = reference.posterior(batch["pixels.0"])
        draws.append(((batch["image.0"] - mean) / deviation).flatten())
    assert torch.cat(draws).std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.covering
@pytest.mark.parametrize("grown", [False, True])
@pytest.mark.parametrize("release", UNETS)
def test_editing_loss_and_gradients(standin, tmp_path, release, grown):
    model = with_input(standin(release), tmp_path, "InstructPix2Pix")
    project, reference = Project(tmp_path, standin(release) if grown else model), reference_of(model)
    add_partners(project, "before")
    if grown:
        weight = reference.denoiser.conv_in.weight
        weight[:, :4], weight[:, 4:] = read_tensors(project.model / "unet" / WEIGHTS)["conv_in.weight"], 0
    start = reference.denoiser.conv_in.weight.clone()

    def arguments_of(batch, given, named):
        pixels = batch["pixels.0"]
        with torch.no_grad():
            source = reference.pipeline.prepare_image_latents(pixels, len(pixels), 1, torch.float32, "cpu", False)
        return (torch.cat([given[0], source], 1), *given[1:]), named

    settings = WITH_INPUTS | (ONE_STEP | WHOLE if grown else UPDATE)
    check_step(project, settings, reference, twins_in(reference, settings), arguments_of)
    assert reference.denoiser.conv_in.weight.equal(start)


@pytest.mark.covering(release=["sd1.5"])
@pytest.mark.parametrize("release", UNETS)
def test_an_inpainting_export_gives_the_pipelines_picture(standin, tmp_path, release):
    """The ancestral sampler shows the order of all the draws."""
    project = Project(tmp_path, with_input(standin(release), tmp_path, "Inpaint"))
    ancestral = "EulerAncestralDiscreteScheduler"
    change_json(project.model / "scheduler/scheduler_config.json", _class_name=ancestral)
    change_json(project.model / "model_index.json", scheduler=["diffusers", ancestral])
    project.train(WHOLE | {"train.steps": 1})
    check_picture(project.run / "exports/cat-000001", tmp_path, "Inpaint")


@pytest.mark.covering(release=["sdxl-base"])
@pytest.mark.parametrize("release", UNETS)
def test_a_grown_export_gives_the_pipelines_picture(standin, tmp_path, release):
    project = Project(tmp_path, standin(release))
    add_partners(project, "before")
    project.train(WHOLE | WITH_INPUTS | {"train.steps": 2, "optimizer.lr": 0.01})
    export = project.run / "exports/cat-000002"
    check_picture(export, tmp_path, "InstructPix2Pix")


def test_the_image_guidance(standin, tmp_path):
    model = with_input(standin("sd1.5"), tmp_path, "InstructPix2Pix")
    pictures = [
        check_picture(model, tmp_path, "InstructPix2Pix", None, {"model.image_guidance": g}, image_guidance_scale=g)
        for g in (1, 3)
    ]
    assert difference(*pictures).mean() > 1


@pytest.mark.covering
@pytest.mark.parametrize("task", CHANNELS)
@pytest.mark.parametrize("release", UNETS)
def test_a_single_file_and_its_export(standin, tmp_path, release, task):
    """An editing model grows from the base model's file."""
    base, grows = standin(release, "SINGLE_FILE"), task != "Inpaint"
    project = Project(tmp_path, base if grows else with_input(base, tmp_path, task))
    settings = WHOLE | {"train.steps": 1, "output.single_file": True, "model.tokenizers": base}
    settings |= {"model.path": project.probe("single-file").rename(tmp_path / "single.safetensors")}
    add_partners(project, "before")
    project.train(settings | (WITH_INPUTS if grows else {}))
    export = project.run / "exports/cat-000001"
    check_picture(export.with_suffix(".safetensors"), tmp_path, task, export, {"model.tokenizers": base})


@pytest.mark.parametrize(("release", "name"), [("sd1.5-inpainting", "SD 1.5"), ("sdxl-inpainting", "SDXL")])
def test_the_real_inpainting_releases(tmp_path, release, name):
    project = Project(tmp_path, release_data(f"releases/{release}"))
    rows = (line.split("\t") for line in call(PROBE, "tensors", "plan", project.config).stdout.splitlines())
    asked = {tensor: json.loads(shape) for part, tensor, shape in rows if part == "unet"}
    assert asked == read_shapes(project.model / "shapes/unet.tsv")
    assert project.plan()["model"] == f"{name} inpainting"


def test_resuming_and_the_forecast_of_inpainting(standin, tmp_path):
    check_run(Project(tmp_path, with_input(standin("sd1.5"), tmp_path, "Inpaint")), {})


def test_resuming_and_the_forecast_of_a_grown_model(standin, tmp_path):
    project = Project(tmp_path, standin("sdxl-base"))
    add_partners(project, "before")
    check_run(project, WHOLE | WITH_INPUTS | {"data.0.input_dropout": 0.2}, resolution=512)


def test_other_input_channels_are_refused(standin, tmp_path):
    project = Project(tmp_path, standin("sd1.5"))
    change_json(project.own_model() / "unet/config.json", in_channels=5)
    project.refuses("in_channels", "8 for InstructPix2Pix", "9 for inpainting")

"""FLUX.1 Kontext and FLUX.2 with reference images, and FLUX.1 Fill."""

import shutil

import diffusers
import pytest
from parity import (
    ALPHA,
    RANK,
    TOKENS,
    UPDATE,
    assert_same,
    check_gradients,
    difference,
    gesso_sample,
    our_picture,
    their_picture,
)
from PIL import Image, ImageOps
from safetensors.torch import load_file
from support import Project, refusal
from tasks import add_partners, check_run

from tools.photographs import source_folder
from tools.reference import trained
from tools.reference.dumps import read_updates, under
from tools.reference.families import load_reference
from tools.reference.transformer_tasks import Fill, Flux2Edit, Kontext, input_pixels
from tools.standin.fill import as_pipeline, write_fill

TRAINING = {"model.max_tokens": TOKENS, "adapter.rank": RANK, "optimizer.lr": 0.05}
EXPORT = "exports/cat-000004.diffusers.safetensors"


@pytest.fixture(scope="module")
def fill(standin, tmp_path_factory):
    return write_fill(standin("flux1-dev"), tmp_path_factory.mktemp("fill") / "model")


def editor(model):
    pipeline = load_reference(model).pipeline
    if isinstance(pipeline, diffusers.FluxPipeline):
        return Kontext(diffusers.FluxKontextPipeline(**pipeline.components))
    return Flux2Edit(pipeline)


def filler(model):
    return Fill(diffusers.FluxFillPipeline.from_pretrained(model))


def photograph(file, size, name="chelsea.png"):
    Image.open(source_folder() / name).convert("RGB").resize(size).save(file)
    return Image.open(file).copy()


def hole(picture):
    """Its edges cut through latents."""
    mask = Image.new("L", picture.size)
    mask.paste(255, (mask.width // 5, mask.height // 7, mask.width * 2 // 3 + 1, mask.height * 3 // 5))
    return mask


def check_lora(reference, dump):
    trained.add_lora(reference, RANK, ALPHA)
    check_gradients(reference, trained.twins_of(reference, under(load_file(dump), "weights")), dump)


@pytest.mark.covering(release=["flux1-dev"])
@pytest.mark.covering(release=["flux2-dev"], recompute=["all"])
@pytest.mark.parametrize(("inputs", "recompute"), [(["same"], "none"), (["same", "other"], "all")])
@pytest.mark.parametrize("release", ["flux1-dev", "flux2-dev", "flux2-klein-base-4b"])
def test_loss_and_gradients_with_references(standin, tmp_path, release, inputs, recompute):
    project = Project(tmp_path, standin(release))
    add_partners(project, "same")
    add_partners(project, "other", (100, 220), ImageOps.mirror)
    dump = project.probe("gradients", UPDATE | {"data.0.inputs": inputs, "memory.recompute": recompute})
    for batch in read_updates(dump)[0]:
        assert len(input_pixels(batch)) == len(inputs)
        for number, folder in enumerate(inputs):
            assert (batch[f"image.{number}"].shape == batch["latents"].shape) == (folder == "same")
    check_lora(editor(project.model), dump)


@pytest.mark.parametrize(
    ("release", "sizes"),
    [("flux1-dev", [(64, 96)]), ("flux2-klein-base-4b", [(96, 64), (80, 112)])],
)
def test_an_exported_editing_lora_gives_the_pipelines_picture(standin, tmp_path, release, sizes):
    project = Project(tmp_path, standin(release))
    add_partners(project, "before")
    project.train(TRAINING | {"data.0.inputs": ["before"]})
    files = [tmp_path / f"{number}.png" for number in range(len(sizes))]
    images = [photograph(file, size) for file, size in zip(files, sizes, strict=True)]
    words = [word for file in files for word in ("--image", file)]
    ours = our_picture(project.model, tmp_path, "--adapter", project.run / EXPORT, *words)

    reference = editor(project.model)
    options = {"image": images} | ({"max_area": 96 * 64, "_auto_resize": False} if release == "flux1-dev" else {})
    assert difference(ours, their_picture(reference, **options)).mean() > 1
    reference.pipeline.load_lora_weights(project.run / EXPORT)
    assert_same(ours, their_picture(reference, **options))


@pytest.mark.parametrize(
    ("release", "image", "output"),
    [("flux1-dev", (210, 100), (1024, 736)), ("flux2-klein-4b", (1500, 1100), (96, 64))],
)
def test_a_reference_is_scaled_as_by_the_pipeline(standin, tmp_path, release, image, output):
    """One colour is the same under every filter."""
    model, reference = standin(release), editor(standin(release))
    # On such an image, PyTorch's GroupNorm for channels-last tensors loses its precision.
    reference.pipeline.vae.encoder.register_forward_pre_hook(lambda _, given: given[0].contiguous())
    options = {"image": Image.new("RGB", image, "orange"), "width": output[0], "height": output[1]}
    options["image"].save(tmp_path / "flat.png")
    if release == "flux1-dev":
        model = as_pipeline(shutil.copytree(model, tmp_path / "model"), "FluxKontextPipeline")
        options["max_area"] = output[0] * output[1]
    settings = {"sample.size": "{}x{}".format(*output), "sample.steps": 1}
    ours = our_picture(model, tmp_path, "--image", tmp_path / "flat.png", settings=settings)
    assert_same(ours, their_picture(reference, num_inference_steps=1, **options))


def test_an_editing_run_resumes_and_is_forecast(project):
    add_partners(project, "same")
    add_partners(project, "other", (100, 220))
    check_run(project, {"data.0.inputs": ["same", "other"]})


@pytest.mark.covering(recompute=["all"])
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_loss_and_gradients_of_fill(fill, tmp_path, recompute):
    project = Project(tmp_path, fill)
    add_partners(project, "holes", change=hole)
    dump = project.probe("gradients", UPDATE | {"data.0.inpaint_masks": "holes", "memory.recompute": recompute})
    assert all(0.1 < batch["image.mask"].mean() < 0.9 for batch in read_updates(dump)[0])
    check_lora(filler(fill), dump)


def painting(folder):
    """The words of `gesso sample`, and the pipeline's arguments."""
    image = photograph(folder / "image.png", (96, 64))
    hole(image).save(folder / "mask.png")
    return ("--image", folder / "image.png", "--mask", folder / "mask.png"), {"image": image, "mask_image": hole(image)}


def test_an_exported_fill_lora_gives_the_pipelines_picture_with_its_defaults(fill, tmp_path):
    project, reference = Project(tmp_path, fill), filler(fill)
    project.train(TRAINING)
    words, options = painting(tmp_path)
    words += ("--size", "96x64", "--seed", 7, "--max-tokens", TOKENS, "--set", "train.precision=fp32")
    gesso_sample(fill, tmp_path / "out.png", "--adapter", project.run / EXPORT, *words)
    reference.pipeline.load_lora_weights(project.run / EXPORT)
    expected = their_picture(reference, num_inference_steps=50, guidance_scale=30, **options)
    assert_same(Image.open(tmp_path / "out.png"), expected)


def test_fill_from_a_single_file(standin, tmp_path):
    model = write_fill(standin("flux1-dev", "SINGLE_FILE"), tmp_path / "model")
    file, parts = Project(tmp_path, model).single_file()
    words, options = painting(tmp_path)
    assert_same(our_picture(file, tmp_path, *words, settings=parts), their_picture(filler(model), **options))


def test_a_fill_run_resumes_and_is_forecast(fill, tmp_path):
    check_run(Project(tmp_path, fill), {"model.max_tokens": 8})


def test_fill_takes_no_controlnet(fill, tmp_path):
    Project(tmp_path, fill).refuses("FLUX.1 Fill", "ControlNet", settings={"adapter.name": "controlnet"})


@pytest.mark.parametrize(("features", "words"), [(32, "Canny or Depth"), (40, "in_channels")])
def test_other_wide_inputs_are_refused(standin, tmp_path, features, words):
    model = write_fill(standin("flux1-dev"), tmp_path / "model", features)
    refusal(gesso_sample(model, tmp_path / "out.png", status=2), words)

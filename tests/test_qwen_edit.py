"""Qwen-Image-Edit against its pipelines, with the positions that transformers 4 gave an image's tokens."""

import functools
import json

import diffusers
import gguf
import pytest
import torch
from parity import (
    ALPHA,
    LIMIT,
    RANK,
    UPDATE,
    assert_same,
    check_gradients,
    difference,
    our_picture,
    their_picture,
)
from PIL import Image, ImageOps
from quantised import write_gguf
from safetensors.torch import load_file, save_file
from support import PROBE, Project, call, read_tensors, relative_error, release_data
from tasks import add_partners, check_run

from tools.photographs import CAPTIONS
from tools.reference import trained
from tools.reference.dumps import read_updates, under
from tools.reference.qwen_families import QwenImageEdit, unpadded
from tools.standin import sizes
from tools.standin.folder import Folder
from tools.standin.hollow import read_shapes
from tools.standin.qwen_releases import write_qwen_image_edit

FIRST, PLUS, LATEST = "qwen-image-edit", "qwen-image-edit-2509", "qwen-image-edit-2511"
SIZES = {
    # With the real base, the angles for an image's columns would be too small to show.
    "TINY": sizes.changed(sizes.TINY, qwen2_vl={"num_attention_heads": 2, "num_key_value_heads": 1, "rope_theta": 50})
    | {"qwen_tower": {"depth": 2, "hidden_size": 16, "intermediate_size": 12, "num_heads": 2}},
    "SINGLE_FILE": sizes.SINGLE_FILE
    | {"qwen_tower": {"depth": 8, "hidden_size": 160, "intermediate_size": 12, "num_heads": 2}},
}
SIZES["TINY"]["qwen_tower"]["fullatt_block_indexes"] = [1]
NAMES = ["chelsea.png", "coffee.png"]  # of one shape, and with captions of two lengths
ONE_PASS = UPDATE | {"train.global_batch": 2, "data.0.inputs": ["before"]}
MARKER = "__index_timestep_zero__"


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @functools.cache
    def written(release, size="TINY"):
        folder = Folder(tmp_path_factory.mktemp("standin") / release, SIZES[size])
        torch.manual_seed(0)
        write_qwen_image_edit(folder, release)
        return folder.path

    return written


def project_of(folder, model):
    """The references in "before" have their targets' shape, and those in "style" are taller than any side of those."""
    project = Project(folder, model)
    for name in CAPTIONS.keys() - NAMES:
        (project.photos / name).unlink()
        (project.photos / name).with_suffix(".txt").unlink()
    add_partners(project, "before")
    add_partners(project, "style", (150, 400), ImageOps.flip)
    return project


def reference_of(model):
    return QwenImageEdit(diffusers.DiffusionPipeline.from_pretrained(model))


@torch.no_grad()
def check_encoder(reference, dump, count):
    [[batch]] = read_updates(dump)
    texts = unpadded(batch["text_encoder.hidden"], batch["text_encoder.mask"])
    for index, picture in enumerate(batch["pictures"]):
        pixels = [batch[f"pixels.{number}"][index] for number in range(count)]
        assert relative_error(texts[index], reference.text_with(CAPTIONS[NAMES[picture]], pixels)) < LIMIT


@pytest.mark.parametrize(
    ("release", "inputs", "more"),
    [
        (FIRST, ["style"], {}),
        (PLUS, ["before", "style"], {"memory.stream_encoders": True}),
        (LATEST, ["before", "style"], {}),
        (LATEST, ["before"], {"compile.name": "eager", "memory.recompute": "all", "data.0.resolution": 416}),
    ],
)
def test_the_encoder_the_loss_and_the_gradients(model_of, tmp_path, release, inputs, more):
    project = project_of(tmp_path, model_of(release))
    dump, reference = (
        project.probe("gradients", ONE_PASS | {"data.0.inputs": inputs} | more),
        reference_of(project.model),
    )
    check_encoder(reference, dump, len(inputs))
    trained.add_lora(reference, RANK, ALPHA)
    check_gradients(reference, trained.twins_of(reference, under(load_file(dump), "weights")), dump, captions=())


@pytest.mark.parametrize(("release", "adapter", "rate"), [(LATEST, "lora", 1), (FIRST, "none", 0.05)])
def test_the_pipeline_draws_the_same_picture_with_the_export(model_of, tmp_path, release, adapter, rate):
    project = project_of(tmp_path, model_of(release))
    project.train(ONE_PASS | {"adapter.name": adapter, "optimizer.lr": rate})
    image = Image.open(project.photos / "coffee.png").resize((1248, 832))  # a size that the pipelines keep
    image.save(tmp_path / "image.png", compress_level=0)

    def drawn(model, *words):
        return our_picture(model, tmp_path, "--image", tmp_path / "image.png", *words, settings={"sample.steps": 2})

    export = project.run / "exports/cat-000001"
    if adapter == "lora":
        reference, ours = reference_of(project.model), drawn(project.model, "--adapter", f"{export}.safetensors")
        reference.pipeline.load_lora_weights(f"{export}.diffusers.safetensors")
        assert difference(ours, drawn(project.model)).mean() > 1
    else:
        reference, ours = reference_of(export), drawn(export)
    assert_same(ours, their_picture(reference, image=image, num_inference_steps=2))


def test_a_run_resumes_and_is_forecast(model_of, tmp_path):
    check_run(project_of(tmp_path, model_of(LATEST)), {"data.0.inputs": ["before", "style"]}, 640)


def test_single_files(model_of, tmp_path):
    project = project_of(tmp_path, model_of(LATEST, "SINGLE_FILE"))
    marked, parts = project.single_file()
    encoder = read_tensors(project.model / "text_encoder/model.safetensors")
    assert "visual.merger.ln_q.weight" in encoder
    settings = ONE_PASS | parts | {"model.path": marked, "model.llm": project.model / "text_encoder/model.safetensors"}

    def loss(changes):
        return load_file(project.probe("gradients", changes))["loss"].item()

    expected = loss(ONE_PASS)
    assert loss(settings) == pytest.approx(expected, rel=1e-6)
    tensors, bare = read_tensors(marked), tmp_path / "qwen_image_edit.safetensors"
    del tensors[MARKER]
    save_file(tensors, bare)
    settings["model.path"] = bare
    assert loss(settings | {"model.edit": "2511"}) == pytest.approx(expected, rel=1e-6)
    assert loss(settings | {"model.edit": "plus"}) != pytest.approx(expected, rel=1e-6)
    assert "model.edit" in project.gesso("plan", settings=settings, status=2).stderr

    blind = tmp_path / "encoder.gguf"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2VL, 2)
    text = {names.get_name(name, [".weight", ".bias"]): encoder[name] for name in encoder if "visual" not in name}
    write_gguf(blind, text, [gguf.GGMLQuantizationType.F16], "qwen2vl")
    project.refuses(blind, "no vision tower", settings=settings | {"model.edit": "plus", "model.llm": blind})


def test_what_is_refused(model_of, standin, tmp_path):
    project = project_of(tmp_path, model_of(FIRST))
    project.refuses("Qwen-Image-Edit", "inputs")
    project.refuses("Qwen-Image-Edit", "2 folders", settings={"data.0.inputs": ["before", "style"]})
    project.refuses("not Qwen2.5-VL's", settings=ONE_PASS | {"model.tokenizers": standin("qwen-image")})
    project.plan({"model.edit": "none"})


def test_the_real_release(tmp_path):
    project = project_of(tmp_path, release_data(f"releases/{LATEST}"))
    settings = {"data.0.inputs": ["before", "style"], "data.0.resolution": 1024, "train.precision": "bf16"}
    lines = (line.split("\t") for line in call(PROBE, "tensors", "plan", project.config).stdout.splitlines())
    published = {
        (file.stem, name): shape
        for file in (project.model / "shapes").iterdir()
        for name, shape in read_shapes(file).items()
        if name != "lm_head.weight"
    }
    assert {(part, name): json.loads(shape) for part, name, shape in lines} == published
    project.plan(settings | {"memory.budget": "80GiB"}, "--device", "cuda")

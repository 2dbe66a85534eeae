"""Comparisons with diffusers, transformers and PEFT that several test files make. The references run on the CPU."""

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from support import DEVICE, call, relative_error

from tools.photographs import CAPTIONS
from tools.programs import GESSO, set_flags
from tools.reference import trained
from tools.reference.dumps import groups, read_updates, under
from tools.reference.families import load_reference

LIMIT = 1e-4
RANK, ALPHA, TOKENS = 4, 2, 70
# Six photographs in two or three buckets make passes of one and of two pictures.
UPDATE = {
    "model.max_tokens": TOKENS,
    "data.0.resolution": 96,
    "adapter.rank": RANK,
    "adapter.alpha": ALPHA,
    "train.steps": 1,
    "train.batch_size": 2,
    "train.global_batch": 6,
    "objective.guidance": 3.5,
}
IN_ORDER = [CAPTIONS[name] for name in sorted(CAPTIONS)]
PROMPT = "a photo of a cat, looking at the camera!"


@torch.no_grad()
def check_encoders(model, dump, tokens=TOKENS, captions=CAPTIONS):
    reference, pictures = load_reference(model), groups(under(load_file(dump), "pictures"))
    ids = {}
    for name, encoder in reference.encoders().items():

        def note(_, given, named, name=name):
            ids[name] = {"input_ids": given[0]} if given else named

        encoder.register_forward_pre_hook(note, with_kwargs=True)
    assert pictures.keys() == captions.keys()
    for name, ours in pictures.items():
        expected = (*reference.text([captions[name]], tokens), *reference.posterior(ours["pixels"]))
        for encoder in reference.encoders():
            assert ours[encoder].tolist() == reference.ids(ids[encoder], captions[name], tokens)
        for actual, wanted in zip(
            (*reference.joined(ours, tokens), ours["mean"], ours["deviation"]), expected, strict=True
        ):
            assert actual is wanted is None or relative_error(actual, wanted) < LIMIT


def twin(model, weights, settings, dtype=torch.float32):
    """The reference, ready to train what these settings train, and its parameters by Gesso's names."""
    reference, kind = load_reference(model, dtype), settings.get("adapter.name", "lora")
    text_encoders = settings.get("adapter.text_encoders", False)
    if kind == "none":
        trained.freeze(reference)
        for network in trained.networks(reference, text_encoders=text_encoders).values():
            network.requires_grad_()
    else:
        trained.add_lora(reference, RANK, ALPHA, text_encoders=text_encoders, dora=kind == "dora")
    return reference, trained.twins_of(reference, weights)


def check_gradients(reference, twins, dump, captions=IN_ORDER, **options):
    tensors, passes = load_file(dump), read_updates(dump)[0]
    assert any(batch["latents"].shape[2] != batch["latents"].shape[3] for batch in passes)
    with torch.no_grad():
        for batch in passes:
            assert relative_error(batch["prediction"], reference.predict(batch, TOKENS, captions)[0]) < LIMIT
    assert relative_error(tensors["loss"], reference.accumulate(passes, TOKENS, captions, **options)) < LIMIT
    expected = trained.gradients_of(twins)
    # Some gradients are zero but for rounding: softmax ignores a key's bias, and a norm the bias before it.
    rounding = 1e-7 * torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    for name, gradient in expected.items():
        ours = tensors[f"gradients/{name}"].view_as(gradient)  # a 1x1 convolution is a matrix
        assert max(ours.norm(), gradient.norm()) < rounding or relative_error(ours, gradient) < LIMIT, name


def check_update(model, dump, settings=UPDATE, **options):
    check_gradients(*twin(model, under(load_file(dump), "weights"), settings), dump, **options)


def gesso_sample(model, out, *words, status=0):
    return call(
        GESSO, "sample", "--model", model, "--prompt", PROMPT, "--out", out, "--device", DEVICE, *words, status=status
    )


PICTURE = {
    "sample.size": "96x64",
    "sample.seed": 7,
    "sample.steps": 5,
    "sample.guidance": 2.5,
    "model.max_tokens": TOKENS,
}


def our_picture(model, folder, *words, settings=None):
    gesso_sample(
        model, folder / "out.png", *set_flags(PICTURE | {"train.precision": "fp32"} | (settings or {})), *words
    )
    return Image.open(folder / "out.png").copy()


def their_picture(reference, tokens=TOKENS, **options):
    options = {"num_inference_steps": 5, "guidance_scale": 2.5, "width": 96, "height": 64} | options
    return reference.draw(PROMPT, tokens, generator=torch.Generator("cpu").manual_seed(7), **options)


def difference(first, second):
    return np.abs(np.asarray(first, dtype=int) - np.asarray(second, dtype=int))


def assert_same(first, second):
    assert np.asarray(first).std() > 5
    assert difference(first, second).max() <= 1
    assert difference(first, second).mean() <= 0.1

"""Random adapters in other trainers' keys, and what they add to the weights, worked out here in fp64."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support import call, read_tensors, refusal

from tools.programs import GESSO

LIMIT = 1e-5
DOWN_AND_UP = [("lora_A", "lora_B"), ("lora_down", "lora_up")]


def adapter(*words, **options):
    return call(GESSO, "adapter", *words, **options)


def refuses(words, *expected):
    return refusal(adapter(*words, status=2), *expected)


def info(file):
    return json.loads(adapter("info", file, "--json").stdout)


def metadata_of(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def save(file, tensors, metadata=None):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, metadata)
    return file


def weights_of(model):
    """Of a diffusers folder, each after its part's name."""
    files = sorted(model.glob("*/*.safetensors"))
    return {f"{file.parent.name}.{name}": value for file in files for name, value in read_tensors(file).items()}


def layers_of(model, *parts):
    """The shapes of the linear layers and convolutions in these parts, or in the denoiser."""
    return {
        name.removesuffix(".weight"): weight.shape
        for name, weight in weights_of(model).items()
        if name.split(".")[0] in (parts or ("unet", "transformer"))
        and name.endswith(".weight")
        and weight.dim() > 1
        and "embeddings" not in name
    }


def random_lora(layers, rank, alpha=None, seed=0, dtype=torch.float32, names=DOWN_AND_UP[0]):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for stem, (out, *sides) in layers.items():
        down = torch.randn(rank, *sides, generator=generator) / sides[0] ** 0.5
        up = torch.randn(out, rank, *[1] * (len(sides) - 1), generator=generator) / 10
        tensors |= {f"{stem}.{names[0]}.weight": down.to(dtype), f"{stem}.{names[1]}.weight": up.to(dtype)}
        if alpha is not None:
            tensors[f"{stem}.alpha"] = torch.tensor(alpha, dtype=dtype)
    return tensors


def updates_in(tensors):
    """By stem, as matrices."""
    updates = {}
    for key, down in tensors.items():
        for first, second in DOWN_AND_UP:
            if (stem := key.removesuffix(f".{first}.weight")) != key:
                scale = float(tensors.get(f"{stem}.alpha", len(down))) / len(down)
                updates[stem] = (
                    scale * tensors[f"{stem}.{second}.weight"].flatten(1).double() @ down.flatten(1).double()
                )
    return updates


def sum_of(*terms):
    """Each term is a weight, and updates by stem."""
    total = {}
    for weight, updates in terms:
        for stem, update in updates.items():
            total[stem] = total.get(stem, 0) + weight * update
    return total


def assert_updates(actual, expected):
    assert actual.keys() == expected.keys() != set()
    for stem, update in expected.items():
        assert (actual[stem] - update).norm() < LIMIT * update.norm(), stem


def assert_baked(before, after, updates):
    """`updates` are by the names of the weights. All others must have the same bits."""
    assert after.keys() == before.keys() >= updates.keys()
    for name, old in before.items():
        assert (after[name].dtype, after[name].shape) == (old.dtype, old.shape)
        if name not in updates:
            assert after[name].flatten().view(torch.uint8).equal(old.flatten().view(torch.uint8)), name
    changes = {name: (after[name].double() - before[name].double()).flatten() for name in updates}
    assert_updates(changes, {name: update.flatten() for name, update in updates.items()})


def of_weights(updates):
    return {f"{stem}.weight": update for stem, update in updates.items()}

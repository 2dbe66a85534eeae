"""Makes a reference train what Gesso trains, from the same values."""

from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model

from tools.reference.base import Reference
from tools.reference.dumps import Tensors

# By Gesso's name for a trained tensor, the parameters that are its rows.
Twins = dict[str, list[Any]]


def networks(reference: Reference, *, text_encoders: bool) -> dict[str, Any]:
    clips = {name: part for name, part in reference.encoders().items() if "CLIP" in type(part).__name__}
    return {reference.denoiser_folder: reference.denoiser} | (clips if text_encoders else {})


def freeze(reference: Reference) -> None:
    for part in (reference.denoiser, *reference.encoders().values()):
        part.requires_grad_(False)


def layers_of(reference: Reference, name: str) -> tuple[list[Any], str]:
    """For a name such as "unet.conv_in.weight": the layers, and the last word."""
    folder, rest = name.split(".", 1)
    path, _, kind = rest.rpartition(".")
    network = getattr(reference.pipeline, folder)
    if not hasattr(network, "text_model"):
        path = path.removeprefix("text_model.")
    paths = reference.fused_with(path) if network is reference.denoiser else [path]
    return [network.get_submodule(part) for part in paths], kind


def add_lora(reference: Reference, rank: int, alpha: float, *, text_encoders: bool = False, dora: bool = False) -> None:
    """On the family's default targets, with fp32 matrices."""
    freeze(reference)
    for network in networks(reference, text_encoders=text_encoders).values():
        is_target = reference.is_default_target if network is reference.denoiser else lambda path: "layers." in path
        linears = [
            path
            for path, layer in network.named_modules()
            if isinstance(layer, torch.nn.Linear) or path.endswith((".proj_in", ".proj_out"))  # SD 1.5's are 1x1
        ]
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(filter(is_target, linears)), use_dora=dora)
        inject_adapter_in_model(config, network)
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()


def trained_parameters(reference: Reference) -> list[Any]:
    parts = (reference.denoiser, *reference.encoders().values())
    return [parameter for part in parts for parameter in part.parameters() if parameter.requires_grad]


def twins_of(reference: Reference, weights: Tensors) -> Twins:
    """Copies Gesso's values in. It fails unless both sides train the same tensors."""
    twins: Twins = {}
    for name, value in weights.items():
        layers, kind = layers_of(reference, name)
        if kind == "lora_down":  # fused layers share one
            twins[name] = [layers[0].lora_A.default.weight]
            for layer in layers:
                layer.lora_A.default.weight = twins[name][0]
        elif kind == "lora_up":
            twins[name] = [layer.lora_B.default.weight for layer in layers]
        elif kind == "magnitude":
            twins[name] = [layer.lora_magnitude_vector.default.weight for layer in layers]
        elif kind == "ia3_l":
            twins[name] = [layer.ia3_l["default"] for layer in layers]
        else:
            twins[name] = [getattr(layer, kind) for layer in layers]
        for part, rows in zip(twins[name], value.flatten().split([part.numel() for part in twins[name]]), strict=True):
            part.data.copy_(rows.view_as(part))
    for layer in reference.unread_layers():
        layer.requires_grad_(False)
    if set(map(id, trained_parameters(reference))) != {id(part) for parts in twins.values() for part in parts}:
        raise ValueError("Gesso and the reference train different tensors")
    return twins


def gradients_of(twins: Twins) -> Tensors:
    def gradient(part: Any) -> Any:
        return torch.zeros_like(part) if part.grad is None else part.grad

    return {name: torch.cat([gradient(part) for part in parts]) for name, parts in twins.items()}

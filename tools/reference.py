"""FLUX.1 training with diffusers and PEFT: what the tests compare with, and what the benchmark times."""

from pathlib import Path
from typing import Any

import torch
from diffusers import FluxPipeline
from peft import LoraConfig
from safetensors.torch import load_file

Tensors = dict[str, Any]


def under(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(f"{prefix}/"): value for name, value in tensors.items() if name.startswith(f"{prefix}/")}


def groups(tensors: Tensors) -> dict[str, Tensors]:
    """Splits names at their first slash."""
    return {head: under(tensors, head) for head in sorted({name.split("/")[0] for name in tensors})}


def read_updates(dump: Path) -> list[list[Tensors]]:
    """The passes of each update, from what gesso-probe wrote."""
    steps = groups(under(load_file(dump), "updates"))
    return [list(groups(steps[step]).values()) for step in sorted(steps, key=int)]


def add_lora(transformer: Any, rank: int, alpha: float) -> None:
    """On every linear layer in the blocks, with fp32 matrices."""
    targets = [name for name, layer in transformer.named_modules() if isinstance(layer, torch.nn.Linear) and "blocks." in name]
    transformer.requires_grad_(False)
    transformer.add_adapter(LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets))
    for parameter in transformer.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def pack(latents: Any) -> Any:
    return FluxPipeline._pack_latents(latents, *latents.shape)


def predict(transformer: Any, batch: Tensors) -> tuple[Any, Any]:
    """The packed prediction, and the sum over the pictures of the flow-matching loss."""
    device, dtype = transformer.device, transformer.x_embedder.weight.dtype
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    latents, noise, sigma = batch["latents"], batch["noise"], batch["time"].view(-1, 1, 1, 1)
    count, _, height, width = latents.shape
    with torch.autocast(device.type, dtype=torch.bfloat16, enabled=dtype == torch.bfloat16):
        prediction = transformer(
            hidden_states=pack((1 - sigma) * latents + sigma * noise).to(dtype),
            timestep=batch["time"],
            guidance=batch["guidance"] if transformer.config.guidance_embeds else None,
            pooled_projections=batch["pooled"].to(dtype),
            encoder_hidden_states=batch["text"].to(dtype),
            txt_ids=torch.zeros(batch["text"].shape[1], 3, device=device),
            img_ids=FluxPipeline._prepare_latent_image_ids(count, height // 2, width // 2, device, torch.float32),
        ).sample.float()
    return prediction, count * torch.nn.functional.mse_loss(prediction, pack(noise - latents))


def accumulate(transformer: Any, passes: list[Tensors]) -> Any:
    """Runs an update's passes forward and backward, and returns the mean loss of its pictures."""
    pictures = sum(len(batch["time"]) for batch in passes)
    total = 0
    for batch in passes:
        loss = predict(transformer, batch)[1] / pictures
        loss.backward()
        total += loss.detach()
    return total

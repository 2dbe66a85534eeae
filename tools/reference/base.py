"""A diffusers pipeline, and the way that diffusers' training script calls it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tools.reference.dumps import Tensors


class Reference(ABC):
    """A text is the pair of a sequence and a pooled vector. Latents are in the denoiser's scale, and are not packed."""

    denoiser_folder = "transformer"
    scale_argument = "joint_attention_kwargs"  # where the pipeline takes an adapter's strength

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.denoiser = getattr(pipeline, self.denoiser_folder)
        pipeline.set_progress_bar_config(disable=True)

    def encoders(self) -> dict[str, Any]:
        parts = self.pipeline.components.items()
        return {name: part for name, part in parts if name.startswith("text_encoder") and part is not None}

    def unread_layers(self) -> list[Any]:
        return []

    def is_default_target(self, path: str) -> bool:
        return "blocks." in path

    def fused_with(self, path: str) -> list[str]:
        """The layers that are one matrix in the original layout, which Gesso names by the first."""
        if path.endswith(".add_q_proj"):
            return [path.replace("add_q", f"add_{part}") for part in "qkv"]
        return [path[:-1] + part for part in "qkv"] if path.endswith(".to_q") else [path]

    def ids(self, given: Tensors, caption: str, tokens: int) -> list[int]:
        """As Gesso has them, from the arguments that an encoder was given for that caption."""
        return list(given["input_ids"][0].tolist())

    @abstractmethod
    def text(self, captions: Sequence[str], tokens: int) -> tuple[Any, Any]:
        """From the pipeline's own encoders."""

    @abstractmethod
    def joined(self, outputs: Tensors, tokens: int) -> tuple[Any, Any]:
        """From the outputs of Gesso's encoders."""

    @abstractmethod
    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any: ...

    def posterior(self, pixels: Any) -> tuple[Any, Any]:
        distribution, config = self.pipeline.vae.encode(pixels).latent_dist, self.pipeline.vae.config
        shifted = distribution.mean - (config.shift_factor or 0)
        return shifted * config.scaling_factor, distribution.std * config.scaling_factor

    def noised(self, batch: Tensors) -> tuple[Any, Any]:
        """The denoiser's input and its target."""
        sigma = batch["time"].view(-1, 1, 1, 1)
        return (1 - sigma) * batch["latents"] + sigma * batch["noise"], batch["noise"] - batch["latents"]

    def predict(self, batch: Tensors, tokens: int, captions: Sequence[str] = ()) -> tuple[Any, Any]:
        """The prediction and its target. With the captions of all pictures, the pipeline's encoders run too."""
        device, dtype = self.denoiser.device, self.denoiser.dtype
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        with torch.autocast(device.type, dtype=torch.bfloat16, enabled=dtype == torch.bfloat16):
            own = [captions[picture] for picture in batch["pictures"]] if captions else []
            text, pooled = self.text(own, tokens) if own else self.joined(batch, tokens)
            noisy, target = self.noised(batch)
            pooled = None if pooled is None else pooled.to(dtype)
            return self.denoise(noisy.to(dtype), batch, text.to(dtype), pooled).float(), target

    def accumulate(
        self,
        passes: list[Tensors],
        tokens: int,
        captions: Sequence[str] = (),
        losses: Callable[[Any, Any, Tensors], Any] = lambda value, target, _: (value - target).square(),
    ) -> Any:
        """Runs an update's passes forward and backward, and returns the mean loss of its pictures."""
        pictures = sum(len(batch["time"]) for batch in passes)
        total = 0
        for batch in passes:
            loss = losses(*self.predict(batch, tokens, captions), batch).mean((1, 2, 3)).sum() / pictures
            loss.backward()
            total += loss.detach()
        return total

    def draw(self, prompt: str, tokens: int, **options: Any) -> Any:
        return self.pipeline(prompt=prompt, max_sequence_length=tokens, **options).images[0]

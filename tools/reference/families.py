"""For each family, a diffusers pipeline and the way that diffusers' training script calls it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import diffusers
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


def both_clips(outputs: Tensors, name: str) -> Any:
    return torch.cat([outputs[f"text_encoder.{name}"], outputs[f"text_encoder_2.{name}"]], -1)


class Ddpm(Reference):
    """The older kind, with whole-numbered timesteps and a matrix for each of q, k and v."""

    def fused_with(self, path: str) -> list[str]:
        return [path]

    def noised(self, batch: Tensors) -> tuple[Any, Any]:
        process = diffusers.DDPMScheduler.from_config(self.pipeline.scheduler.config)
        arguments = batch["latents"], batch["noise"], batch["time"].long()
        predicts_v = process.config.prediction_type == "v_prediction"
        return process.add_noise(*arguments), process.get_velocity(*arguments) if predicts_v else batch["noise"]


class PixArt(Ddpm):
    """Its text has a mask in place of a pooled vector."""

    def text(self, captions: Sequence[str], tokens: int) -> tuple[Any, Any]:
        text, mask, _, _ = self.pipeline.encode_prompt(list(captions), False, max_sequence_length=tokens)
        return text, mask

    def joined(self, outputs: Tensors, tokens: int) -> tuple[Any, Any]:
        return outputs["text_encoder.hidden"], outputs["text_encoder.mask"]

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        sizes = {"resolution": None, "aspect_ratio": None}
        output = self.denoiser(noisy, text, batch["time"].long(), sizes, encoder_attention_mask=pooled).sample
        return output.chunk(2, 1)[0]

    def draw(self, prompt: str, tokens: int, **options: Any) -> Any:
        return super().draw(prompt, tokens, clean_caption=False, use_resolution_binning=False, **options)


class Sdxl(Ddpm):
    denoiser_folder = "unet"
    scale_argument = "cross_attention_kwargs"

    def is_default_target(self, path: str) -> bool:
        return ".attentions." in path

    def unread_layers(self) -> list[Any]:
        """The pipeline takes CLIP-L's last hidden state but one."""
        return [self.pipeline.text_encoder.encoder.layers[-1], self.pipeline.text_encoder.final_layer_norm]

    def text(self, captions: Sequence[str], tokens: int) -> tuple[Any, Any]:
        text, _, pooled, _ = self.pipeline.encode_prompt(list(captions), do_classifier_free_guidance=False)
        return text, pooled

    def joined(self, outputs: Tensors, tokens: int) -> tuple[Any, Any]:
        return both_clips(outputs, "hidden"), outputs["text_encoder_2.pooled"]

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        added = {"text_embeds": pooled, "time_ids": batch["geometry"]}
        return self.denoiser(noisy, batch["time"].long(), text, added_cond_kwargs=added).sample

    def draw(self, prompt: str, tokens: int, **options: Any) -> Any:
        return self.pipeline(prompt=prompt, **options).images[0]


class Sd3(Reference):
    def text(self, captions: Sequence[str], tokens: int) -> tuple[Any, Any]:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": tokens}
        text, _, pooled, _ = self.pipeline.encode_prompt(list(captions), None, None, **options)
        return text, pooled

    def joined(self, outputs: Tensors, tokens: int) -> tuple[Any, Any]:
        clip, width = both_clips(outputs, "hidden"), self.denoiser.config.joint_attention_dim
        t5 = outputs.get("text_encoder_3.hidden", clip.new_zeros(len(clip), tokens, width))
        text = torch.cat([torch.nn.functional.pad(clip, (0, width - clip.shape[2])), t5], 1)
        return text, both_clips(outputs, "pooled")

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        return self.denoiser(noisy, text, pooled, 1000 * batch["time"]).sample


class Flux1(Reference):
    def fused_with(self, path: str) -> list[str]:
        parts = super().fused_with(path)
        return [*parts, path.replace("attn.to_q", "proj_mlp")] if path.startswith("single") and parts[1:] else parts

    def text(self, captions: Sequence[str], tokens: int) -> tuple[Any, Any]:
        text, pooled, _ = self.pipeline.encode_prompt(list(captions), None, max_sequence_length=tokens)
        return text, pooled

    def joined(self, outputs: Tensors, tokens: int) -> tuple[Any, Any]:
        return outputs["text_encoder_2.hidden"], outputs["text_encoder.pooled"]

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        count, _, height, width = noisy.shape
        packed = self.denoiser(
            hidden_states=self.pipeline._pack_latents(noisy, *noisy.shape),
            timestep=batch["time"],
            guidance=batch["guidance"] if self.denoiser.config.guidance_embeds else None,
            pooled_projections=pooled,
            encoder_hidden_states=text,
            txt_ids=torch.zeros(text.shape[1], 3, device=text.device),
            img_ids=self.pipeline._prepare_latent_image_ids(count, height // 2, width // 2, text.device, torch.float32),
        ).sample
        return self.pipeline._unpack_latents(packed, height, width, 1)


class Flux2(Reference):
    scale_argument = "attention_kwargs"

    def text(self, captions: Sequence[str], tokens: int) -> tuple[Any, Any]:
        return self.pipeline.encode_prompt(list(captions), max_sequence_length=tokens)[0], None

    def joined(self, outputs: Tensors, tokens: int) -> tuple[Any, Any]:
        return outputs["text_encoder.hidden"], None

    def posterior(self, pixels: Any) -> tuple[Any, Any]:
        mean = self.pipeline._encode_vae_image(pixels, None)
        return mean, torch.zeros_like(mean)

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        positions = self.pipeline._prepare_latent_ids(noisy).to(text.device)
        packed = self.denoiser(
            hidden_states=self.pipeline._pack_latents(noisy),
            timestep=batch["time"],
            guidance=batch["guidance"] if self.denoiser.config.guidance_embeds else None,
            encoder_hidden_states=text,
            txt_ids=self.pipeline._prepare_text_ids(text).to(text.device),
            img_ids=positions,
        ).sample
        return packed.mT.reshape(noisy.shape)


FAMILIES: dict[str, Callable[[Any], Reference]] = {
    "StableDiffusionXLPipeline": Sdxl,
    "StableDiffusion3Pipeline": Sd3,
    "PixArtSigmaPipeline": PixArt,
    "FluxPipeline": Flux1,
    "Flux2Pipeline": Flux2,
    "Flux2KleinPipeline": Flux2,
}


def load_reference(model: Path, dtype: Any = torch.float32, *, only_denoiser: bool = False) -> Reference:
    index = json.loads((model / "model_index.json").read_text())
    parts = {name: source for name, source in index.items() if isinstance(source, list)}
    unused = ("text_encoder", "tokenizer", "vae") if only_denoiser else ()
    absent = {name: None for name, source in parts.items() if source[0] is None or name.startswith(unused)}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model, torch_dtype=dtype, **absent)
    return FAMILIES[index["_class_name"]](pipeline)

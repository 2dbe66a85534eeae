"""The reference for each family."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch

from tools.reference.base import Reference
from tools.reference.dumps import Tensors
from tools.reference.qwen_families import Anima, Krea2, QwenImage, ZImage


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


class Unet(Ddpm):
    denoiser_folder = "unet"
    scale_argument = "cross_attention_kwargs"

    def is_default_target(self, path: str) -> bool:
        return ".attentions." in path

    def draw(self, prompt: str, tokens: int, **options: Any) -> Any:
        return self.pipeline(prompt=prompt, **options).images[0]


class Sd15(Unet):
    def text(self, captions: Sequence[str], tokens: int) -> tuple[Any, Any]:
        return self.pipeline.encode_prompt(list(captions), "cpu", 1, False)[0], None

    def joined(self, outputs: Tensors, tokens: int) -> tuple[Any, Any]:
        return outputs["text_encoder.hidden"], None

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        return self.denoiser(noisy, batch["time"].long(), text).sample


class Sdxl(Unet):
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
    "StableDiffusionPipeline": Sd15,
    "ZImagePipeline": ZImage,
    "Krea2Pipeline": Krea2,
    "QwenImagePipeline": QwenImage,
}


def load_reference(model: Path, dtype: Any = torch.float32, *, only_denoiser: bool = False) -> Reference:
    if (model / "modular_model_index.json").exists():
        modular = diffusers.ModularPipeline.from_pretrained(str(model))
        modular.load_components(["transformer"] if only_denoiser else None, torch_dtype=dtype)
        return Anima(modular)
    index = json.loads((model / "model_index.json").read_text())
    parts = {name: source for name, source in index.items() if isinstance(source, list)}
    unused = ("text_encoder", "tokenizer", "vae") if only_denoiser else ()
    absent = {name: None for name, source in parts.items() if source[0] is None or name.startswith(unused)}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model, torch_dtype=dtype, **absent)
    return FAMILIES[index["_class_name"]](pipeline)

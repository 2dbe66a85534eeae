"""The references for the families with a Qwen text encoder. Their text has a mask in place of a pooled vector."""

from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from diffusers.modular_pipelines.anima.encoders import AnimaTextEncoderStep
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as edit_plus
from torch.nn.utils.rnn import pad_sequence

from tools.reference.base import Reference
from tools.reference.dumps import Tensors


def padded(texts: Sequence[Any], length: int | None = None) -> tuple[Any, Any]:
    """Each one's rows and then zeros, and the mask."""
    rows = pad_sequence(list(texts), batch_first=True)
    if length:
        rows = torch.cat([rows, rows.new_zeros(len(rows), length - rows.shape[1], *rows.shape[2:])], 1)
    lengths = torch.tensor([len(text) for text in texts], device=rows.device)
    return rows, torch.arange(rows.shape[1], device=rows.device) < lengths[:, None]


def unpadded(rows: Any, mask: Any) -> list[Any]:
    return list(rows) if mask is None else [own[real.bool()] for own, real in zip(rows, mask, strict=True)]


class Unpadded(Reference):
    scale_argument = "attention_kwargs"

    def fused_with(self, path: str) -> list[str]:
        return [path]

    def ids(self, given: Tensors, caption: str, tokens: int) -> list[int]:
        return list(given["input_ids"][given["attention_mask"].bool()].tolist())

    def joined(self, outputs: Tensors, tokens: int) -> tuple[Any, Any]:
        mask = outputs.get("text_encoder.real", outputs.get("text_encoder.mask"))
        return padded(unpadded(outputs["text_encoder.hidden"], mask))


def less_one(options: dict[str, Any]) -> dict[str, Any]:
    """For the pipelines whose guidance is the usual CFG scale less one."""
    return options | {"guidance_scale": options["guidance_scale"] - 1}


class ZImage(Unpadded):
    scale_argument = "joint_attention_kwargs"
    fused_with = Reference.fused_with

    def is_default_target(self, path: str) -> bool:
        return path.startswith("layers.") and "adaLN" not in path

    def text(self, captions: Sequence[str], tokens: int) -> tuple[Any, Any]:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": tokens}
        return padded(self.pipeline.encode_prompt(list(captions), **options)[0])

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        images = self.denoiser(list(noisy.unsqueeze(2)), 1 - batch["time"], unpadded(text, pooled)).sample
        return -torch.stack(images).squeeze(2)

    def draw(self, prompt: str, tokens: int, **options: Any) -> Any:
        return super().draw(prompt, tokens, **less_one(options))


class WithQwenImageVae(Unpadded):
    def posterior(self, pixels: Any) -> tuple[Any, Any]:
        vae = self.pipeline.vae
        distribution = vae.encode(pixels.unsqueeze(2)).latent_dist
        mean, deviation = (torch.tensor(vae.config[key]).view(-1, 1, 1) for key in ("latents_mean", "latents_std"))
        return (distribution.mean.squeeze(2) - mean) / deviation, distribution.std.squeeze(2) / deviation

    def packed(self, latents: Any) -> Any:
        return self.pipeline._pack_latents(latents, *latents.shape)

    def unpacked(self, tokens: Any, like: Any) -> Any:
        return diffusers.QwenImagePipeline._unpack_latents(tokens, *like.shape[2:], 1).squeeze(2)


class Krea2(WithQwenImageVae):
    """Its text is always padded to the full length, as the pipeline and the training script have it."""

    def is_default_target(self, path: str) -> bool:
        return not path.endswith("projector")

    def text(self, captions: Sequence[str], tokens: int) -> tuple[Any, Any]:
        return padded(unpadded(*self.pipeline.encode_prompt(list(captions), max_sequence_length=tokens)), tokens)

    def joined(self, outputs: Tensors, tokens: int) -> tuple[Any, Any]:
        rows, mask = padded(unpadded(*super().joined(outputs, tokens)), tokens)
        return rows.unflatten(2, (self.denoiser.config.num_text_layers, -1)), mask

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        grid = [side // 2 for side in noisy.shape[2:]]
        positions = self.pipeline.prepare_position_ids(text.shape[1], *grid, text.device)
        return self.unpacked(
            self.denoiser(self.packed(noisy), text, batch["time"], positions, pooled.bool()).sample, noisy
        )

    def draw(self, prompt: str, tokens: int, **options: Any) -> Any:
        return super().draw(prompt, tokens, **less_one(options))


class QwenImage(WithQwenImageVae):
    def is_default_target(self, path: str) -> bool:
        return "blocks." in path and "_mod." not in path

    def unread_layers(self) -> list[Any]:
        last = self.denoiser.transformer_blocks[-1]
        return [last.attn.to_add_out, last.txt_mlp]

    def ids(self, given: Tensors, caption: str, tokens: int) -> list[int]:
        return super().ids(given, caption, tokens)[: tokens + self.pipeline.prompt_template_encode_start_idx]

    def text(self, captions: Sequence[str], tokens: int) -> tuple[Any, Any]:
        return padded(unpadded(*self.pipeline.encode_prompt(list(captions), max_sequence_length=tokens)))

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        shapes = [[(1, noisy.shape[2] // 2, noisy.shape[3] // 2)]] * len(noisy)
        mask = None if len(text) == 1 else pooled.bool()
        return self.unpacked(self.denoiser(self.packed(noisy), text, mask, batch["time"], shapes).sample, noisy)

    def draw(self, prompt: str, tokens: int, **options: Any) -> Any:
        options["true_cfg_scale"] = options.pop("guidance_scale")
        return super().draw(prompt, tokens, **{"negative_prompt": " "} | options)


class QwenImageEdit(QwenImage):
    """With the argument that the pipelines leave out. Without it, transformers 5 numbers images as if text."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)

        def mark_images(encoder: Any, given: Any, named: Tensors) -> tuple[Any, Tensors]:
            return given, named | {"mm_token_type_ids": (named["input_ids"] == encoder.config.image_token_id).int()}

        pipeline.text_encoder.register_forward_pre_hook(mark_images, with_kwargs=True)

    def text_with(self, caption: str, pixels: Sequence[Any]) -> Any:
        """The rows of one caption, whose references are each [3, height, width]."""
        plus = isinstance(self.pipeline, diffusers.QwenImageEditPlusPipeline)
        area = edit_plus.CONDITION_IMAGE_SIZE if plus else edit_plus.VAE_IMAGE_SIZE
        images = []
        for own in pixels:
            [image] = self.pipeline.image_processor.postprocess(own[None])
            width, height = edit_plus.calculate_dimensions(area, image.width / image.height)
            images.append(self.pipeline.image_processor.resize(image, height, width))
        return self.pipeline.encode_prompt(caption, images)[0][0]

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        images = [noisy, *(batch[name] for name in sorted(batch) if name.startswith("image."))]
        shapes = [[(1, image.shape[2] // 2, image.shape[3] // 2) for image in images]] * len(noisy)
        tokens = [self.packed(image) for image in images]
        result = self.denoiser(torch.cat(tokens, 1), text, pooled.bool(), batch["time"], shapes).sample
        return self.unpacked(result[:, : tokens[0].shape[1]].contiguous(), noisy)


class Anima(WithQwenImageVae):
    """With the original's epsilon in the norms of q and k, where diffusers has 1e-5."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        for name, layer in self.denoiser.named_modules():
            if name.endswith((".norm_q", ".norm_k")):
                layer.eps = 1e-6

    def is_default_target(self, path: str) -> bool:
        return "blocks." in path and ".norm" not in path

    def ids(self, given: Tensors, caption: str, tokens: int) -> list[int]:
        runs = (
            super().ids(given, caption, tokens),
            self.pipeline.t5_tokenizer(caption, truncation=True, max_length=tokens).input_ids,
        )
        return [run[index] if index < len(run) else -1 for index in range(max(map(len, runs))) for run in runs]

    def text(self, captions: Sequence[str], tokens: int) -> tuple[Any, Any]:
        made = AnimaTextEncoderStep.encode_prompt(self.pipeline, list(captions), None, False, tokens)
        names = "qwen_prompt_embeds", "t5_input_ids", "t5_attention_mask", "qwen_attention_mask"
        return self.pipeline.text_conditioner(*(made[name] for name in names)).detach(), None

    def joined(self, outputs: Tensors, tokens: int) -> tuple[Any, Any]:
        return outputs["text_encoder.hidden"], None

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        no_padding = noisy.new_zeros(1, 1, *noisy.shape[2:])
        return self.denoiser(noisy.unsqueeze(2), batch["time"], text, padding_mask=no_padding).sample.squeeze(2)

    def draw(self, prompt: str, tokens: int, **options: Any) -> Any:
        self.pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(options.pop("guidance_scale")))
        if self.scale_argument in options:
            self.denoiser.set_adapters("default_0", options.pop(self.scale_argument)["scale"])
        return self.pipeline(prompt=prompt, max_sequence_length=tokens, output="images", **options)[0]

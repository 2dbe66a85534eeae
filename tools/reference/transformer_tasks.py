"""FLUX and SD3 with input images, as their pipelines prepare them. A batch has those as "pixels.0" and so on."""

from typing import Any

import torch

from tools.reference.dumps import Tensors
from tools.reference.families import Flux1, Flux2, Sd3


def input_pixels(batch: Tensors) -> list[Any]:
    return [batch[name] for name in sorted(batch) if name.startswith("pixels.")]


class Flux1Task(Flux1):
    def arguments(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Tensors:
        """Those of text-to-image."""
        count, _, height, width = noisy.shape
        return {
            "hidden_states": self.pipeline._pack_latents(noisy, *noisy.shape),
            "timestep": batch["time"],
            "guidance": batch["guidance"],
            "pooled_projections": pooled,
            "encoder_hidden_states": text,
            "txt_ids": torch.zeros(text.shape[1], 3),
            "img_ids": self.pipeline._prepare_latent_image_ids(count, height // 2, width // 2, "cpu", torch.float32),
        }

    def run(self, noisy: Any, arguments: Tensors) -> Any:
        height, width = noisy.shape[2:]
        tokens = self.denoiser(**arguments).sample[:, : height * width // 4]
        return self.pipeline._unpack_latents(tokens, height, width, 1)


class Kontext(Flux1Task):
    """The pipeline takes one reference. More are numbered on, as by ComfyUI's method "index"."""

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        given = self.arguments(noisy, batch, text, pooled)
        for number, pixels in enumerate(input_pixels(batch), 1):
            with torch.no_grad():
                _, tokens, _, ids = self.pipeline.prepare_latents(pixels, *noisy.shape[:2], 16, 16, noisy.dtype, "cpu")
            given["hidden_states"] = torch.cat([given["hidden_states"], tokens], 1)
            given["img_ids"] = torch.cat([given["img_ids"], ids * torch.tensor([number, 1, 1])])
        return self.run(noisy, given)


class Fill(Flux1Task):
    """The masked image's latents are a draw, so it takes the batch's."""

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        given, vae, mask = self.arguments(noisy, batch, text, pooled), self.pipeline.vae.config, batch["image.mask"]
        drawn = batch["image.0"] / vae.scaling_factor + vae.shift_factor
        mask, masked = self.pipeline.prepare_mask_latents(
            mask, drawn, *noisy.shape[:2], 1, *mask.shape[2:], noisy.dtype, "cpu", None
        )
        return self.run(noisy, given | {"hidden_states": torch.cat([given["hidden_states"], masked, mask], 2)})


class Flux1Control(Flux1Task):
    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        given, controlnet = self.arguments(noisy, batch, text, pooled), self.pipeline.controlnet
        with torch.no_grad():
            control = self.pipeline._pack_latents(self.posterior(batch["pixels.0"])[0], *noisy.shape)
        own = given if controlnet.config.guidance_embeds else given | {"guidance": None}
        double, single = controlnet(controlnet_cond=control, return_dict=False, **own)
        return self.run(noisy, given | {"controlnet_block_samples": double, "controlnet_single_block_samples": single})


class Flux2Edit(Flux2):
    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        with torch.no_grad():
            references = [
                self.pipeline.prepare_image_latents([pixels[None] for pixels in own], 1, None, "cpu", noisy.dtype)
                for own in zip(*input_pixels(batch), strict=True)
            ]
        tokens, ids = (torch.cat(parts) for parts in zip(*references, strict=True))
        packed = self.denoiser(
            hidden_states=torch.cat([self.pipeline._pack_latents(noisy), tokens], 1),
            timestep=batch["time"],
            guidance=batch["guidance"] if self.denoiser.config.guidance_embeds else None,
            encoder_hidden_states=text,
            txt_ids=self.pipeline._prepare_text_ids(text),
            img_ids=torch.cat([self.pipeline._prepare_latent_ids(noisy), ids], 1),
        ).sample
        return packed[:, : noisy[0, 0].numel()].mT.reshape(noisy.shape)


class Sd3Control(Sd3):
    """With the mean of the control latents. The pipeline draws them, but not from its generator."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        encode = pipeline.vae.encode

        def without_deviation(pixels: Any) -> Any:
            output = encode(pixels)
            output.latent_dist.std.zero_()
            return output

        pipeline.vae.encode = torch.no_grad()(without_deviation)

    def denoise(self, noisy: Any, batch: Tensors, text: Any, pooled: Any) -> Any:
        vae, controlnet, time = self.pipeline.vae, self.pipeline.controlnet, 1000 * batch["time"]
        zeros = controlnet.config.force_zeros_for_pooled_projection
        control = vae.encode(batch["pixels.0"]).latent_dist.mean - (0 if zeros else vae.config.shift_factor)
        [residuals] = controlnet(
            noisy, control * vae.config.scaling_factor, 1, text, 0 * pooled if zeros else pooled, time
        ).values()
        return self.denoiser(noisy, text, pooled, time, residuals).sample

"""What each release is made of."""

import functools
import json
from pathlib import Path
from typing import Any

import diffusers
import torch

from tools.standin import qwen_releases
from tools.standin.folder import Folder
from tools.standin.sizes import TINY, Sizes

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
NO_QUANT_CONVS = {"use_quant_conv": False, "use_post_quant_conv": False}


def add_vae(folder: Folder, channels: int, **config: Any) -> int:
    vae = folder.make_vae(channels, **config)
    folder.add("vae", vae)
    return int(vae.config.latent_channels)


def write_sd15(folder: Folder, _release: str) -> None:
    folder.add_clip("text_encoder", "clip_l", projects=False)
    add_vae(folder, 4)
    text = folder.sizes["clip_l"]["hidden_size"]
    folder.add_denoiser(
        "unet", lambda: diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=text, **folder.sizes["sd15"])
    )
    # As published, it leaves the rest to the defaults of whichever sampler reads it.
    sampler = {"_class_name": "PNDMScheduler", "skip_prk_steps": True, "set_alpha_to_one": False, "clip_sample": False}
    (folder.path / "scheduler").mkdir()
    (folder.path / "scheduler/scheduler_config.json").write_text(json.dumps(BETAS | sampler))
    folder.index |= {"scheduler": ["diffusers", "PNDMScheduler"]}
    folder.index |= {"safety_checker": [None, None], "feature_extractor": [None, None]}
    folder.finish("StableDiffusionPipeline", requires_safety_checker=False)


def write_sdxl(folder: Folder, release: str) -> None:
    sizes = folder.sizes
    folder.add_clip("text_encoder", "clip_l", projects=False)
    folder.add_clip("text_encoder_2", "clip_g", projects=True)
    add_vae(folder, 4, scaling_factor=0.13025)
    unet = functools.partial(
        diffusers.UNet2DConditionModel,
        sample_size=128,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=sizes["clip_l"]["hidden_size"] + sizes["clip_g"]["hidden_size"],
        addition_embed_type="text_time",
        projection_class_embeddings_input_dim=sizes["clip_g"]["projection_dim"]
        + 6 * sizes["sdxl"]["addition_time_embed_dim"],
        use_linear_projection=True,
        **sizes["sdxl"],
    )
    folder.add_denoiser("unet", unet)
    process: dict[str, Any] = {"timestep_spacing": "leading"}
    if release == "sdxl-v-prediction":
        process = {"timestep_spacing": "trailing", "prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    folder.add("scheduler", diffusers.EulerDiscreteScheduler(**BETAS, **process))
    folder.finish("StableDiffusionXLPipeline", force_zeros_for_empty_prompt=True)


def write_sd3(folder: Folder, release: str) -> None:
    sizes = folder.sizes
    folder.add_clip("text_encoder", "clip_l", projects=True)
    folder.add_clip("text_encoder_2", "clip_g", projects=True)
    if release.endswith("without-t5"):
        folder.index |= {"text_encoder_3": [None, None], "tokenizer_3": [None, None]}
    else:
        folder.add_t5("text_encoder_3")
    channels = add_vae(folder, 16, scaling_factor=1.5305, shift_factor=0.0609, **NO_QUANT_CONVS)
    transformer = functools.partial(
        diffusers.SD3Transformer2DModel,
        in_channels=channels,
        out_channels=channels,
        joint_attention_dim=sizes["t5"]["d_model"],
        pooled_projection_dim=sizes["clip_l"]["projection_dim"] + sizes["clip_g"]["projection_dim"],
        caption_projection_dim=sizes["sd3"]["num_attention_heads"] * sizes["sd3"]["attention_head_dim"],
        qk_norm="rms_norm" if release.startswith("sd3.5") else None,
        dual_attention_layers=tuple(range(sizes["sd3"]["num_layers"] // 2 + 1)) if release == "sd3.5-medium" else (),
        **sizes["sd3"],
    )
    folder.add_denoiser("transformer", transformer)
    folder.add("scheduler", diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0))
    folder.finish("StableDiffusion3Pipeline")


def flux1_transformer(sizes: Sizes, channels: int, *, guided: bool) -> Any:
    return diffusers.FluxTransformer2DModel(
        guidance_embeds=guided,
        in_channels=4 * channels,
        joint_attention_dim=sizes["t5"]["d_model"],
        pooled_projection_dim=sizes["clip_l"]["hidden_size"],
        **sizes["flux1"],
    )


def write_flux1(folder: Folder, release: str) -> None:
    dev = release == "flux1-dev"
    folder.add_clip("text_encoder", "clip_l", projects=False)
    folder.add_t5("text_encoder_2")
    channels = add_vae(folder, 16, scaling_factor=0.3611, shift_factor=0.1159, **NO_QUANT_CONVS)
    folder.add_denoiser("transformer", lambda: flux1_transformer(folder.sizes, channels, guided=dev))
    folder.add(
        "scheduler", diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev)
    )
    folder.finish("FluxPipeline")


def write_flux2(folder: Folder, release: str) -> None:
    dev = release == "flux2-dev"
    folder.add_language_model(mistral=dev, tied=release.endswith("4b"))
    channels = add_vae(folder, 32, folds=True)
    text = 3 * folder.sizes["llm"]["hidden_size"]
    transformer = functools.partial(
        diffusers.Flux2Transformer2DModel,
        guidance_embeds=dev,
        in_channels=4 * channels,
        joint_attention_dim=text,
        **folder.sizes["flux2"],
    )
    folder.add_denoiser("transformer", transformer)
    folder.add("scheduler", diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True))
    if dev:
        folder.finish("Flux2Pipeline")
    else:
        folder.finish("Flux2KleinPipeline", **({} if "base" in release else {"is_distilled": True}))


def write_pixart(path: Path) -> Path:
    """For examples/family-plugin."""
    torch.manual_seed(0)
    folder = Folder(path, TINY)
    folder.add_t5("text_encoder")
    add_vae(folder, 4, scaling_factor=0.13025)
    sizes = {"num_layers": 3, "num_attention_heads": 3, "attention_head_dim": 16, "cross_attention_dim": 48}
    published = {"sample_size": 128, "interpolation_scale": 2, "use_additional_conditions": False}
    text = TINY["t5"]["d_model"]
    folder.add("transformer", diffusers.PixArtTransformer2DModel(caption_channels=text, **sizes, **published))
    folder.add("scheduler", diffusers.DPMSolverMultistepScheduler())
    folder.finish("PixArtSigmaPipeline")
    return path


RELEASES = {
    **dict.fromkeys(["sdxl-base", "sdxl-v-prediction"], write_sdxl),
    **dict.fromkeys(["sd3-medium", "sd3.5-medium", "sd3.5-large", "sd3.5-large-without-t5"], write_sd3),
    **dict.fromkeys(["flux1-dev", "flux1-schnell"], write_flux1),
    **dict.fromkeys(
        ["flux2-dev", "flux2-klein-4b", "flux2-klein-base-4b", "flux2-klein-9b", "flux2-klein-base-9b"], write_flux2
    ),
    "sd1.5": write_sd15,
    **dict.fromkeys(["z-image", "z-image-turbo"], qwen_releases.write_z_image),
    **dict.fromkeys(["krea2-raw", "krea2-turbo"], qwen_releases.write_krea2),
    "anima": qwen_releases.write_anima,
    "qwen-image": qwen_releases.write_qwen_image,
}


def write_standin(path: Path, release: str, sizes: Sizes = TINY, **options: Any) -> Path:
    torch.manual_seed(0)
    RELEASES[release](Folder(path, sizes, **options), release)
    return path

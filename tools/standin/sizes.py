"""The sizes of stand-ins: for each part, the arguments of its diffusers or transformers config."""

from typing import Any

Sizes = dict[str, dict[str, Any]]


def changed(sizes: Sizes, **parts: dict[str, Any]) -> Sizes:
    return sizes | {part: sizes[part] | values for part, values in parts.items()}


def heads(count: int, width: int) -> dict[str, int]:
    return {"num_attention_heads": count, "attention_head_dim": width}


def clip(width: int, hidden: int, head_count: int, layers: int, projection: int) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "projection_dim": projection}
    return sizes | {"num_attention_heads": head_count, "num_hidden_layers": layers}


# Sizes differ from each other on purpose, and the heads of T5 and the language models do not add up to their width, so
# that mix-ups show.
TINY: Sizes = {
    "sdxl": {
        "block_out_channels": (8, 16, 24),
        "attention_head_dim": (1, 2, 4),
        "transformer_layers_per_block": (1, 1, 2),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "addition_time_embed_dim": 6,
    },
    "sd3": heads(3, 16) | {"num_layers": 3, "pos_embed_max_size": 21},
    "flux1": heads(3, 16) | {"num_layers": 2, "num_single_layers": 2, "axes_dims_rope": (4, 6, 6)},
    "flux2": heads(3, 16) | {"num_layers": 2, "num_single_layers": 2, "axes_dims_rope": (2, 4, 6, 4)},
    "sd15": {
        "block_out_channels": (8, 16, 24, 24),
        "attention_head_dim": 2,
        "layers_per_block": 1,
        "norm_num_groups": 4,
    },
    "z_image": {"dim": 48, "n_heads": 3, "n_kv_heads": 3, "n_layers": 2, "n_refiner_layers": 1, "axes_dims": (4, 6, 6)},
    "krea2": heads(4, 16)
    | {"num_layers": 2, "num_key_value_heads": 2, "intermediate_size": 72, "axes_dims_rope": (4, 6, 6)}
    | {"text_num_attention_heads": 2, "text_num_key_value_heads": 2, "text_intermediate_size": 44}
    | {"num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1},
    "anima": heads(3, 16) | {"num_layers": 2, "adaln_lora_dim": 12},
    "anima_text": {"model_dim": 24, "num_attention_heads": 2, "num_layers": 2},
    "qwen_image": heads(3, 16) | {"num_layers": 3, "axes_dims_rope": (4, 6, 6)},
    "qwen_vae": {"base_dim": 4, "num_res_blocks": 1, "z_dim": 4}
    | {"latents_mean": [0.3, -0.2, 0.1, 0.5], "latents_std": [0.4, 0.7, 1.3, 0.5]},
    "qwen2_vl": {"hidden_size": 32, "intermediate_size": 28, "num_attention_heads": 4, "num_key_value_heads": 2},
    "vae": {"block_out_channels": (8, 16, 24, 24), "latent_channels": 4, "norm_num_groups": 4, "layers_per_block": 1},
    "clip_l": clip(16, 44, 4, 2, 12),
    "clip_g": clip(20, 36, 2, 3, 28),
    "t5": {"d_model": 40, "d_kv": 12, "num_heads": 3, "d_ff": 52, "num_layers": 2},
    "llm": {
        "hidden_size": 20,
        "intermediate_size": 28,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
    },
}

# As small as a single file can be. It does not state the width of heads or the number of groups, so those are the real
# ones.
SINGLE_FILE = changed(
    TINY,
    sdxl={"block_out_channels": (32, 64, 128), "attention_head_dim": (1, 1, 2), "norm_num_groups": 32}
    | {"addition_time_embed_dim": 256, "layers_per_block": 2},
    sd3=heads(2, 64),
    flux1=heads(2, 128) | {"axes_dims_rope": (16, 56, 56)},
    flux2=heads(2, 128) | {"axes_dims_rope": (32, 32, 32, 32)},
    vae={"block_out_channels": (32, 32, 64, 64), "norm_num_groups": 32},
    clip_l=clip(64, 44, 1, 2, 64),
    clip_g=clip(128, 36, 2, 3, 128),
    t5={"d_model": 200},
    llm={"head_dim": 128},
    sd15={"block_out_channels": (32, 64, 128, 128), "attention_head_dim": 8, "norm_num_groups": 32},
    z_image={"dim": 256, "n_heads": 2, "n_kv_heads": 2, "axes_dims": (32, 48, 48)},
    krea2=heads(2, 128) | {"num_key_value_heads": 1, "axes_dims_rope": (32, 48, 48)},
    anima=heads(2, 128),
    qwen_image=heads(2, 128) | {"axes_dims_rope": (16, 56, 56)},
    qwen2_vl={"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1},
) | {"qwen_vae": {"base_dim": 4, "num_res_blocks": 1}}

# The published widths and the published denoisers. The encoders are shallow or hollow: they run once, before training.
REAL: Sizes = {
    "sdxl": {
        "block_out_channels": (320, 640, 1280),
        "attention_head_dim": (5, 10, 20),
        "transformer_layers_per_block": (1, 2, 10),
        "addition_time_embed_dim": 256,
    },
    "sd3": heads(24, 64) | {"num_layers": 24, "pos_embed_max_size": 192},
    "flux1": heads(24, 128) | {"num_layers": 19, "num_single_layers": 38},
    "flux2": heads(24, 128) | {"num_layers": 5, "num_single_layers": 20},
    "sd15": {},
    "z_image": {},
    "krea2": {},
    "anima": heads(16, 128),
    "anima_text": {"model_dim": 1024, "num_layers": 1},
    "qwen_image": {},
    "qwen_vae": {},
    "qwen2_vl": {"hidden_size": 3584, "intermediate_size": 28, "num_attention_heads": 28, "num_key_value_heads": 4},
    "vae": {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2},
    "clip_l": clip(768, 3072, 12, 2, 768),
    "clip_g": clip(1280, 5120, 20, 2, 1280),
    "t5": {"d_model": 4096, "d_kv": 64, "num_heads": 64, "d_ff": 10240, "num_layers": 1},
    "llm": TINY["llm"] | {"hidden_size": 2560, "head_dim": 128},
}

# Where a release differs from the smallest of its family.
REAL_BY_RELEASE: dict[str, Sizes] = {
    "sd3.5-medium": changed(REAL, sd3={"pos_embed_max_size": 384}),
    "sd3.5-large": changed(REAL, sd3=heads(38, 64) | {"num_layers": 38}),
    "flux2-klein-9b": changed(
        REAL, flux2=heads(32, 128) | {"num_layers": 8, "num_single_layers": 24}, llm={"hidden_size": 4096}
    ),
    "flux2-dev": changed(
        REAL, flux2=heads(48, 128) | {"num_layers": 8, "num_single_layers": 48}, llm={"hidden_size": 5120}
    ),
}


def real(release: str, depth: tuple[int, ...] = ()) -> Sizes:
    """`depth` is FLUX's double and single blocks, the depth of SDXL's two levels with attention, or the main blocks;
    for Z-Image and Krea 2 these are followed by the blocks of each refiner or text stage."""
    sizes = REAL_BY_RELEASE.get(release.replace("-base", ""), REAL)
    if not depth:
        return sizes
    flux = {"num_layers": depth[0], "num_single_layers": depth[-1]}
    unet = {"transformer_layers_per_block": (1, depth[0], depth[-1])}
    plain = {"num_layers": depth[0]}
    krea2 = plain | {"num_layerwise_text_blocks": depth[-1], "num_refiner_text_blocks": depth[-1]}
    z_image = {"n_layers": depth[0], "n_refiner_layers": depth[-1]}
    return changed(
        sizes, flux1=flux, flux2=flux, sd3=plain, sdxl=unet, anima=plain, qwen_image=plain, krea2=krea2, z_image=z_image
    )

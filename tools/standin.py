"""Has diffusers write a FLUX.1 with random weights: a tiny one, or one of the real width.

python -m tools.standin FOLDER [--release flux1-schnell] [--real-width --depth 1,2] [--dtype bf16]
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
from safetensors.torch import load_file, save_file
from transformers import CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

from tools.standin_tokenizers import write_clip_tokenizer, write_t5_tokenizer

Shapes = dict[str, dict[str, Any]]

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

SENTENCES = [
    "a photo of a cat lying on a sofa, looking at the camera",
    "an astronaut in an orange suit smiles beside a flag",
    "a cup of coffee with a spoon on a wooden table",
    "a rocket stands on the launch pad at dusk!",
    "the quick brown fox jumps over 12 lazy dogs... isn't it (very) quick?",
]

# Sizes differ from each other on purpose, and T5's heads do not add up to its width, so that mix-ups show.
TINY: Shapes = {
    "transformer": {"num_attention_heads": 3, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)},
    "vae": {"block_out_channels": (8, 16, 24, 24), "latent_channels": 4, "norm_num_groups": 4, "layers_per_block": 1},
    "clip": {"hidden_size": 32, "intermediate_size": 44, "num_attention_heads": 4, "num_hidden_layers": 2},
    "t5": {"d_model": 40, "d_kv": 12, "num_heads": 3, "d_ff": 52, "num_layers": 2},
}

# The published widths. The encoders are one layer deep: they run once, before training.
REAL_WIDTH: Shapes = {
    "transformer": {"num_attention_heads": 24, "attention_head_dim": 128},
    "vae": {"block_out_channels": (128, 256, 512, 512), "latent_channels": 16, "layers_per_block": 2},
    "clip": {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 1},
    "t5": {"d_model": 4096, "d_kv": 64, "num_heads": 64, "d_ff": 10240, "num_layers": 1},
}

MODEL_INDEX = {
    "_class_name": "FluxPipeline",
    "_diffusers_version": "0.30.0",
    "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "text_encoder_2": ["transformers", "T5EncoderModel"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "tokenizer_2": ["transformers", "T5TokenizerFast"],
    "transformer": ["diffusers", "FluxTransformer2DModel"],
    "vae": ["diffusers", "AutoencoderKL"],
}


def make_transformer(shapes: Shapes, depth: tuple[int, int], *, guided: bool) -> Any:
    return FluxTransformer2DModel(
        num_layers=depth[0],
        num_single_layers=depth[1],
        guidance_embeds=guided,
        in_channels=4 * shapes["vae"]["latent_channels"],
        joint_attention_dim=shapes["t5"]["d_model"],
        pooled_projection_dim=shapes["clip"]["hidden_size"],
        **shapes["transformer"],
    )


def make_vae(shapes: Shapes) -> Any:
    levels = len(shapes["vae"]["block_out_channels"])
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
        **shapes["vae"],
    )


def make_clip(shapes: Shapes, vocabulary: int) -> Any:
    # The published config has these ids, although the tokenizer uses others.
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    return CLIPTextModel(CLIPTextConfig(vocab_size=vocabulary, hidden_act="quick_gelu", **ids, **shapes["clip"]))


def make_t5(shapes: Shapes, vocabulary: int) -> Any:
    return T5EncoderModel(T5Config(vocab_size=vocabulary, feed_forward_proj="gated-gelu", **shapes["t5"]))


def write_pipeline_files(folder: Path, *, dynamic_shift: bool, extra: dict[str, Any] | None = None) -> None:
    (folder / "model_index.json").write_text(json.dumps(MODEL_INDEX | (extra or {}), indent=2) + "\n")
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0 if dynamic_shift else 1.0, use_dynamic_shifting=dynamic_shift)
    scheduler.save_pretrained(folder / "scheduler")


def randomise_constants(model: Any) -> Any:
    """Fresh norm weights are all 1 and many biases all 0, which would hide their being swapped or left out."""
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.min() == tensor.max():
                tensor.add_(torch.randn_like(tensor), alpha=0.2)
    return model


def restore_published_clip_names(folder: Path) -> None:
    """The releases have a prefix that today's transformers no longer writes."""

    def published(name: str) -> str:
        return "text_model." + name.removeprefix("text_model.")

    for file in folder.glob("*.safetensors"):
        tensors = {published(name): tensor.clone() for name, tensor in load_file(file).items()}
        save_file(tensors, file, metadata={"format": "pt"})
    for file in folder.glob("*.index.json"):
        index = json.loads(file.read_text())
        index["weight_map"] = {published(name): shard for name, shard in index["weight_map"].items()}
        file.write_text(json.dumps(index))


def write_flux1(
    folder: Path,
    *,
    release: str = "flux1-dev",
    shapes: Shapes = TINY,
    depth: tuple[int, int] = (2, 2),
    dtype: torch.dtype = torch.float32,
    shard_size: str = "10GB",
) -> Path:
    """Writes the stand-in in the published layout, one component at a time."""
    torch.manual_seed(0)
    dev = release == "flux1-dev"

    def save(name: str, model: Any) -> None:
        randomise_constants(model).to(dtype).save_pretrained(folder / name, max_shard_size=shard_size)

    save("text_encoder", make_clip(shapes, write_clip_tokenizer(folder / "tokenizer", SENTENCES)))
    restore_published_clip_names(folder / "text_encoder")
    save("text_encoder_2", make_t5(shapes, write_t5_tokenizer(folder / "tokenizer_2", SENTENCES)))
    save("vae", make_vae(shapes))
    save("transformer", make_transformer(shapes, depth, guided=dev))
    write_pipeline_files(folder, dynamic_shift=dev)
    return folder


def parse_depth(text: str) -> tuple[int, int]:
    double, single = text.split(",")
    return int(double), int(single)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", choices=["flux1-dev", "flux1-schnell"], default="flux1-dev")
    parser.add_argument("--real-width", action="store_true")
    parser.add_argument("--depth", type=parse_depth, default=(2, 2), help="double and single blocks, as in 19,38")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--shard-size", default="10GB")
    args = parser.parse_args()
    write_flux1(
        args.folder,
        release=args.release,
        shapes=REAL_WIDTH if args.real_width else TINY,
        depth=args.depth,
        dtype=DTYPES[args.dtype],
        shard_size=args.shard_size,
    )


if __name__ == "__main__":
    main()

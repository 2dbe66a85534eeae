"""Makes demo/model, a miniature FLUX.1 that draws coloured shapes.

    ./dev build && .venv/bin/python -m demo.make_model WORK_FOLDER

The text encoders stay random, which is enough to tell twenty captions apart. PyTorch trains the VAE, and Gesso
trains the denoiser. A second call with the same folder continues where the first stopped.
"""

import argparse
import random
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch

from demo import pictures
from tools import standin
from tools.standin_tokenizers import write_clip_tokenizer, write_t5_tokenizer

HERE = Path(__file__).parent
VAE_UPDATES = 4000
SHAPES: standin.Shapes = {
    "transformer": {"num_attention_heads": 4, "attention_head_dim": 32, "axes_dims_rope": (4, 14, 14)},
    "vae": {
        "block_out_channels": (16, 32, 32),
        "latent_channels": 4,
        "norm_num_groups": 4,
        "layers_per_block": 1,
        "mid_block_add_attention": False,
        "sample_size": pictures.SIDE,
    },
    "clip": {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2},
    "t5": {"d_model": 64, "d_kv": 16, "num_heads": 4, "d_ff": 128, "num_layers": 1},
}


def varied_pictures(count: int, rng: random.Random) -> torch.Tensor:
    """Both styles, half of them in any colours, so that the VAE can show more than the denoiser has seen."""

    def any_colour() -> pictures.Colour:
        return rng.randrange(256), rng.randrange(256), rng.randrange(256)

    drawn = []
    for _ in range(count):
        painter = pictures.flat if rng.random() < 0.5 else pictures.neon
        shape = rng.choice(pictures.SHAPES)
        if rng.random() < 0.5:
            drawn.append(painter(shape, rng.choice(list(pictures.COLOURS.values())), rng))
        else:
            drawn.append(painter(shape, any_colour(), rng, any_colour()))
    return torch.from_numpy(np.stack(drawn)).permute(0, 3, 1, 2) / 127.5 - 1


def train_vae() -> Any:
    data = varied_pictures(3000, random.Random(0))
    vae = standin.make_vae(SHAPES).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, VAE_UPDATES, pct_start=0.05, cycle_momentum=False)
    for update in range(VAE_UPDATES):
        batch = data[torch.randint(len(data), (8,))]
        posterior = vae.encode(batch).latent_dist
        error = (vae.decode(posterior.sample()).sample - batch).abs().mean()
        (error + 2e-6 * posterior.kl().mean()).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if update % 250 == 0:
            print(f"VAE update {update}: error {error.item():.4f}", flush=True)
    with torch.no_grad():
        latents = vae.encode(data[:256]).latent_dist.mean
    vae.register_to_config(shift_factor=round(latents.mean().item(), 4), scaling_factor=round(1 / latents.std().item(), 4))
    return vae.to(memory_format=torch.contiguous_format)


def fresh_denoiser() -> Any:
    """Modulations start at zero, so that every block starts as the identity."""
    denoiser = standin.make_transformer(SHAPES, (2, 2), guided=False)
    for name, tensor in denoiser.named_parameters():
        if "norm" in name and ".linear." in name:
            torch.nn.init.zeros_(tensor)
    return denoiser


def write_untrained(folder: Path) -> None:
    torch.manual_seed(0)
    sentences = [f"a neon {colour} {shape}" for colour, shape in pictures.SUBJECTS]
    clip = standin.make_clip(SHAPES, write_clip_tokenizer(folder / "tokenizer", sentences))
    t5 = standin.make_t5(SHAPES, write_t5_tokenizer(folder / "tokenizer_2", sentences))
    clip.half().save_pretrained(folder / "text_encoder")
    t5.half().save_pretrained(folder / "text_encoder_2")
    fresh_denoiser().save_pretrained(folder / "transformer")
    train_vae().half().save_pretrained(folder / "vae")
    recommended = {"resolution": pictures.SIDE, "max_tokens": 8, "steps": 20}
    standin.write_pipeline_files(folder, dynamic_shift=False, extra={"_gesso": recommended})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    if not (work / "untrained/model_index.json").exists():
        write_untrained(work / "untrained")
    pictures.write_dataset(work / "shapes", pictures.flat, "a {colour} {shape}", pictures.SUBJECTS * 100)
    config = shutil.copy(HERE / "pretrain.toml", work)
    subprocess.run([HERE.parent / "build/bin/gesso", "train", config], check=True)
    shutil.rmtree(HERE / "model", ignore_errors=True)
    shutil.copytree(max((work / "run/exports").iterdir()), HERE / "model")


if __name__ == "__main__":
    main()

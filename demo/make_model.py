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
from diffusers import FlowMatchEulerDiscreteScheduler

from demo import pictures
from tools.standin.folder import Folder
from tools.standin.releases import NO_QUANT_CONVS, flux1_transformer
from tools.standin.sizes import Sizes, heads

HERE = Path(__file__).parent
VAE_UPDATES = 4000
CHANNELS = 4
SIZES: Sizes = {
    "flux1": heads(4, 32) | {"num_layers": 2, "num_single_layers": 2, "axes_dims_rope": (4, 14, 14)},
    "vae": {
        "block_out_channels": (16, 32, 32),
        "norm_num_groups": 4,
        "layers_per_block": 1,
        "mid_block_add_attention": False,
        "sample_size": pictures.SIDE,
    },
    "clip_l": {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2},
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


def train_vae(folder: Folder) -> Any:
    data = varied_pictures(3000, random.Random(0))
    vae = folder.make_vae(CHANNELS, **NO_QUANT_CONVS).to(memory_format=torch.channels_last)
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
            print(f"VAE step {update}: error {error.item():.4f}", flush=True)
    with torch.no_grad():
        latents = vae.encode(data[:256]).latent_dist.mean
    vae.register_to_config(
        shift_factor=round(latents.mean().item(), 4), scaling_factor=round(1 / latents.std().item(), 4)
    )
    return vae.to(memory_format=torch.contiguous_format)


def fresh_denoiser() -> Any:
    """Modulations start at zero, so that every block starts as the identity."""
    denoiser = flux1_transformer(SIZES, CHANNELS, guided=False)
    for name, tensor in denoiser.named_parameters():
        if "norm" in name and ".linear." in name:
            torch.nn.init.zeros_(tensor)
    return denoiser


def write_untrained(path: Path) -> None:
    torch.manual_seed(0)
    sentences = [f"a neon {colour} {shape}" for colour, shape in pictures.SUBJECTS]
    folder = Folder(path, SIZES, torch.float16, sentences=sentences, randomise=False)
    folder.add_clip("text_encoder", "clip_l", projects=False)
    folder.add_t5("text_encoder_2")
    folder.add("transformer", fresh_denoiser())
    folder.add("vae", train_vae(folder))
    folder.add("scheduler", FlowMatchEulerDiscreteScheduler())
    folder.finish("FluxPipeline", _gesso={"resolution": pictures.SIDE, "max_tokens": 8, "steps": 20})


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

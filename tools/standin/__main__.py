"""Writes a model with random weights: a tiny one, or one of a release's real width."""

import argparse
from pathlib import Path

import torch

from tools.standin import sizes
from tools.standin.releases import RELEASES, write_standin

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.standin", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", choices=RELEASES, default="flux1-dev")
    parser.add_argument("--real-width", action="store_true")
    parser.add_argument("--depth", type=numbers, default=(), help=f"with --real-width, as in 1,2. {sizes.real.__doc__}")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    args = parser.parse_args()
    torch.set_default_dtype(DTYPES[args.dtype])  # a full-size denoiser may not fit in fp32
    chosen = sizes.real(args.release, args.depth) if args.real_width else sizes.TINY
    write_standin(args.folder, args.release, chosen, dtype=DTYPES[args.dtype])


if __name__ == "__main__":
    main()

"""Counts the launches, bytes, FLOPs and waits of a LoRA step in Gesso and in diffusers + PEFT, at full size on the mock
GPU, and calculates the time that they imply. docs/performance.md explains the columns.
"""

import argparse
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.counted import RELEASES, Job, total
from tools import mock_gpu

LAUNCH_SECONDS = 3e-6
WAITING_FOR_MEMORY = ("adapters", "joins", "8-bit", "widening", "rows", "optimizer")
LIBRARY_CALLS = (
    "mm",
    "addmm",
    "bmm",
    "cudnn_convolution",
    "convolution_backward",
    "_scaled_dot_product",
    "_foreach",
    "_fused",
)
SELECTIVE, CHECKPOINTED = {"memory.recompute": "selective"}, {"memory.recompute": "all"}
VARIANTS: dict[str, dict[str, Any]] = {"selective": SELECTIVE, "checkpointed": CHECKPOINTED}
QUANTISED: dict[str, dict[str, Any]] = {
    "int8 products, selective": SELECTIVE | {"compile.matmul": "int8"},
    "int8 products, checkpointed": CHECKPOINTED | {"compile.matmul": "int8"},
    "int8 weights, selective": SELECTIVE | {"memory.quantize": "int8"},
    "NF4 weights, selective": SELECTIVE | {"memory.quantize": "nf4"},
}


@dataclass
class Card:
    """What it is taken to do in a second."""

    products: float
    eight_bit: float
    attention_forward: float
    attention_backward: float
    memory: float

    def seconds(self, counts: Counter[str]) -> float:
        rates = {
            "products": self.products,
            "8-bit products": self.eight_bit,
            "attention forward": self.attention_forward,
            "attention backward": self.attention_backward,
        }
        arithmetic = sum(counts[f"flops in {kind}"] / rate for kind, rate in rates.items())
        moving = sum(counts[f"bytes in {kind}"] for kind in WAITING_FOR_MEMORY) / self.memory
        return arithmetic + moving + counts["launches"] * LAUNCH_SECONDS


CARDS = {
    "H100": Card(700e12, 1250e12, 600e12, 500e12, 2.8e12),
    "4090": Card(155e12, 500e12, 150e12, 150e12, 0.9e12),
    "3090": Card(65e12, 220e12, 60e12, 60e12, 0.83e12),
}


def as_if_compiled(peer: Counter[str], ours: Counter[str]) -> Counter[str]:
    """The peer's calls of the libraries, with everything between them fused into as little as Gesso has there."""
    counts = peer.copy()
    for kind in ("joins", "rows"):
        counts[f"bytes in {kind}"] = ours[f"bytes in {kind}"]
    libraries = sum(peer[key] for key in peer if key.removeprefix("launches in ").startswith(LIBRARY_CALLS))
    counts["launches"] = libraries + ours["launches in row kernel"]
    counts["peak bytes"] = 0
    return counts


def print_row(name: str, counts: Counter[str]) -> None:
    gigabytes = [counts[f"bytes in {kind}"] / 1e9 for kind in WAITING_FOR_MEMORY]
    print(
        f"  {name:36}{counts['launches']:9}{counts['waits']:6}{total(counts, 'flops') / 1e12:7.1f}",
        *(f"{amount:10.1f}" for amount in (total(counts, "bytes") / 1e9, *gigabytes)),
        f"{counts['peak bytes'] / 2**30:9.1f}" if counts["peak bytes"] else " " * 9,
        *(f"{1000 * card.seconds(counts):9.0f}" for card in CARDS.values()),
        sep="",
        flush=True,
    )


def compare(job: Job, variants: dict[str, dict[str, Any]]) -> None:
    print(f"\n{RELEASES[job.family]:38}{'launches':>9}{'waits':>6}{'TFLOP':>7}", end="")
    print(*(f"{kind:>10}" for kind in ("GB moved", *WAITING_FOR_MEMORY)), f"{'peak GiB':>9}", sep="", end="")
    print(*(f"{name + ' ms':>9}" for name in CARDS), sep="")
    ours = {}
    for name, settings in [("", dict[str, Any]()), *variants.items()]:
        ours[name] = job.gesso(settings)
        print_row(f"Gesso, {name}".removesuffix(", "), ours[name])
    for name, flags in {"": [], "checkpointed": ["--checkpointing"]}.items():
        peer = job.peer(*flags)
        print_row(f"peer, {name}".removesuffix(", "), peer)
        print_row("  if compiled, by calculation", as_if_compiled(peer, ours[name]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev counts", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"{', '.join(RELEASES)}; all by default")
    parser.add_argument("--quantised", action="store_true", help="also in 8 and 4 bits; FLUX.1 then writes 19 GB")
    args = parser.parse_args()
    if unknown := set(args.families) - set(RELEASES):
        parser.error(f"there is no family called {unknown.pop()}; the families are {', '.join(RELEASES)}")
    if not mock_gpu.IS_BUILT:
        sys.exit(f"Nothing can be counted: {mock_gpu.NOT_BUILT}.")
    for family in args.families or RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            compare(Job(Path(folder), family), VARIANTS | (QUANTISED if args.quantised else {}))


if __name__ == "__main__":
    main()

"""Times an AdamW step on the tensors of a rank-32 SDXL LoRA, in turns with torch.optim.AdamW(fused=True)."""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bench.processes import run, spread
from tools.programs import PROBE, ROOT, set_flags

RANK, STEPS, WARM_UP = 32, 40, 10
TEXT = 2048
# For each width: the transformers, and their blocks in all.
LEVELS = {640: (5, 10), 1280: (6, 60)}


def lora_shapes() -> list[tuple[int, int]]:
    layers = []
    for width, (transformers, blocks) in LEVELS.items():
        block = [(width, width)] * 6 + [(TEXT, width)] * 2 + [(width, 8 * width), (4 * width, width)]
        layers += [(width, width)] * 2 * transformers + block * blocks
    return [shape for inputs, outputs in layers for shape in ((RANK, inputs), (outputs, RANK))]


def time_gesso(tensors: dict[str, torch.Tensor], name: str, device: str) -> float:
    with tempfile.TemporaryDirectory() as work:
        file, config = Path(work) / "tensors.safetensors", Path(work) / "gesso.toml"
        save_file(tensors, file)
        config.write_text(f'model.path = "{ROOT / "demo/model"}"\ndata = [{{ path = "." }}]\n')
        run(
            [
                PROBE,
                "steps",
                file,
                "plan",
                config,
                *set_flags({"optimizer.name": name, "train.steps": STEPS, "train.device": device}),
            ]
        )
        return float(load_file(file)["seconds"][WARM_UP:].median())


def time_pytorch(tensors: dict[str, torch.Tensor], device: str) -> float:
    names = [name.removeprefix("values/") for name in tensors if name.startswith("values/")]
    values = [tensors[f"values/{name}"].to(device, copy=True).requires_grad_() for name in names]
    optimizer, seconds = torch.optim.AdamW(values, lr=1e-4, fused=True), []
    wait = torch.cpu.synchronize if device == "cpu" else torch.cuda.synchronize
    for _ in range(STEPS):
        for name, value in zip(names, values, strict=True):
            value.grad = tensors[f"gradients/{name}"][0].to(device, copy=True)
        wait(device)
        start = time.perf_counter()
        optimizer.step()
        wait(device)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP:])


def benchmark(args: argparse.Namespace) -> None:
    shapes, tensors = lora_shapes(), dict[str, torch.Tensor]()
    for index, shape in enumerate(shapes):
        tensors |= {f"values/{index}": torch.randn(shape), f"gradients/{index}": torch.randn(1, *shape)}
    print(f"\nAn optimizer step on {len(shapes)} tensors with {sum(map(math.prod, shapes)):,} values, in ms")
    turns = [
        (
            time_gesso(tensors, "adamw", args.device),
            time_pytorch(tensors, args.device),
            time_gesso(tensors, "adamw8bit", args.device),
        )
        for _ in range(args.turns)
    ]
    for name, seconds in zip(
        ("Gesso adamw", "PyTorch, fused", "Gesso adamw8bit"), zip(*turns, strict=True), strict=True
    ):
        print(f"  {name:18}{spread([1000 * value for value in seconds])}")
    print(f"  Speed against PyTorch: {spread([theirs / ours for ours, theirs, _ in turns])}")

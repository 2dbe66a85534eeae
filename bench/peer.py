"""The peer's side of a step: trains a LoRA with diffusers + PEFT, and prints each step as a JSON line."""

import argparse
import functools
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bench.faster_library import use_faster_library
from tools.reference import trained
from tools.reference.dumps import read_updates
from tools.reference.families import load_reference


def count_bytes(update: Callable[[], Any], weights: list[Any], device: str) -> tuple[Any, dict[str, int]]:
    """Also counts what autograd saves other than weights, and the most that tensors take."""
    own = {weight.untyped_storage().data_ptr() for weight in weights}
    saved: dict[int, int] = {}

    def note(tensor: Any) -> Any:
        if (address := tensor.untyped_storage().data_ptr()) not in own:
            saved[address] = tensor.untyped_storage().nbytes()
        return tensor

    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with profile, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = update()
    if device != "cpu":
        return loss, {
            "saved_bytes": sum(saved.values()),
            "peak_bytes": torch.cuda.max_memory_allocated(device),
            "reserved_bytes": torch.cuda.max_memory_reserved(device),
        }
    events = sorted(
        (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"),
        key=lambda event: event.start_ns(),
    )
    resident = sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in weights)  # with AdamW's state
    return loss, {
        "saved_bytes": sum(saved.values()),
        "peak_bytes": resident + max(itertools.accumulate(event.nbytes() for event in events)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("batches", type=Path, help="what gesso-probe wrote")
    parser.add_argument("--device", required=True)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--compile", action="store_true", help="each repeated block, with torch.compile")
    parser.add_argument("--same-products", action="store_true", help="frozen layers may multiply as Gesso's do")
    parser.add_argument("--count", action="store_true", help="count bytes in the first step")
    args = parser.parse_args()

    reference = load_reference(
        args.model, torch.float32 if args.precision == "fp32" else torch.bfloat16, only_denoiser=True
    )
    reference.denoiser.to(args.device)
    trained.add_lora(reference, args.rank, args.rank)
    if args.same_products:
        use_faster_library(reference.denoiser)
    if args.checkpointing:
        reference.denoiser.enable_gradient_checkpointing()
    if args.compile:
        for block in reference.denoiser.modules():
            if type(block).__name__.endswith("TransformerBlock"):
                block.compile()
    parameters = trained.trained_parameters(reference)
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)

    for number, passes in enumerate(read_updates(args.batches)):
        start, counted = time.perf_counter(), dict[str, int]()
        if args.count and number == 0:
            weights = [*reference.denoiser.parameters(), *reference.denoiser.buffers()]
            loss, counted = count_bytes(
                functools.partial(reference.accumulate, passes, args.tokens), weights, args.device
            )
        else:
            loss = reference.accumulate(passes, args.tokens)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        # item() waits for the device.
        print(json.dumps({"loss": loss.item(), "seconds": time.perf_counter() - start, "ended": time.time()} | counted))


if __name__ == "__main__":
    main()

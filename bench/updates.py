"""Times a LoRA step in Gesso and in diffusers + PEFT, in turns.

Both sides get the same weights, photograph, noise, timesteps, targets and precision, and the same LibTorch.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from bench.alternation import alternate
from bench.processes import gib, run, spread
from bench.workload import Turn, Workload
from tools.programs import PROBE, held_bytes


def gemm_rate(workload: Workload) -> float:
    """The FLOPs in a second of the best large product that LibTorch has here."""
    side, device = (2048 if workload.on_cpu else 8192), workload.args.device
    square = torch.randn(side, side, device=device, dtype=torch.float32 if workload.on_cpu else torch.bfloat16)
    products: list[Callable[[], torch.Tensor]] = [lambda: square @ square.T]
    if workload.on_cpu:
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], ""))
    seconds = []
    for product in products * 6:
        start = time.perf_counter()
        product()[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def report(workload: Workload, sides: dict[str, list[Turn]], flops: float) -> None:
    rate = gemm_rate(workload)
    print(f"  {'':20}{'s/step':>24}{f'of {rate / 1e9:.0f} GFLOP/s':>18}{'peak resident':>15}{'first step done':>19}")
    for name, turns in sides.items():
        seconds = [turn.seconds() for turn in turns]
        resident, start = (
            max(turn.resident_bytes for turn in turns) / 2**30,
            min(turn.seconds_to_start for turn in turns),
        )
        print(
            f"  {name:20}{spread(seconds):>24}{flops / statistics.median(seconds) / rate:18.0%}"
            f"{resident:11.2f} GiB{start:17.1f} s"
        )
    for name, turns in list(sides.items())[1:]:
        ratios = [theirs.seconds() / own.seconds() for own in sides["Gesso"] for theirs in turns]
        print(f"  Speed against the {name}: {spread(ratios)}", flush=True)


def compare_step_by_step(workload: Workload, settings: dict[str, Any]) -> None:
    sides = workload.steppers(settings)
    # Neither the steps that warm up nor the last, which in Gesso also saves, are timed.
    seconds = {name: each[2:] for name, each in alternate(sides, workload.args.updates - 1).items()}
    ours, theirs = (json.loads(sides[name].steps.read_text().splitlines()[0]) for name in ("Gesso", "peer"))
    workload.require_same_work(ours, theirs)
    print(f"  Gesso: {spread(seconds['Gesso'])} s for each of {len(seconds['Gesso'])} steps")
    for name in list(sides)[1:]:
        ratios = [other / own for own, other in zip(seconds["Gesso"], seconds[name], strict=True)]
        low, median, high = statistics.quantiles(ratios)
        print(
            f"  Speed against the {name}: {median:.2f} (quartiles {low:.2f} and {high:.2f}); "
            f"faster in {sum(ratio > 1 for ratio in ratios)} steps",
            flush=True,
        )


def compare(args: argparse.Namespace, family: str) -> None:
    workload, settings = Workload(args, family), {"memory.recompute": "none", "memory.stream": "none"}
    print(f"\n{workload.title}, without gradient checkpointing", flush=True)
    workload.write_batches()
    if args.alternate:
        compare_step_by_step(workload, settings)
        return
    sides: dict[str, list[Turn]] = {"Gesso": [], "peer": []}
    for turn in range(args.turns):
        sides["Gesso"].append(workload.gesso(settings))
        sides["peer"].append(workload.peer(*(["--count"] if turn == 0 else [])))
        if workload.on_cpu:
            sides.setdefault("peer, our products", []).append(workload.peer("--same-products"))
        # A compiled peer takes minutes to start, so it gets more turns only if it is the faster one.
        if args.compiled and (turn == 0 or sides["peer, compiled"][0].seconds() < sides["peer"][0].seconds()):
            sides.setdefault("peer, compiled", []).append(workload.peer("--compile"))
    workload.require_same_work(sides["Gesso"][0].updates[0], sides["peer"][0].updates[0])
    plan = workload.plan(settings)
    report(workload, sides, plan["flops"])

    saved, counted = int(run([PROBE, "saved", "plan", *workload.config(settings)]).printed), sides["peer"][0].updates[0]
    print(f"  Saved for backward: {saved / 2**20:.0f} MiB, {saved / counted['saved_bytes']:.1%} of the peer's")
    peak = max(update["peak_bytes"] for update in sides["Gesso"][0].updates)
    planned = plan["phases"]["update"]["device"]
    print(
        f"  Tensors at the peak: {gib(peak)} (planned {gib(planned['total'] - planned['overhead'])}), "
        f"the peer's {gib(counted['peak_bytes'])}"
    )


def compare_in_equal_memory(args: argparse.Namespace) -> None:
    workload = Workload(args, "sd3")
    print(f"\n{workload.title}, in the memory that the peer needs with checkpointing", flush=True)
    workload.write_batches()
    sides: dict[str, list[Turn]] = {"Gesso": [], "peer": []}
    for _ in range(args.turns):
        sides["peer"].append(workload.peer("--checkpointing", "--count"))
        budget = held_bytes(sides["peer"][0].updates[0])
        settings = {"memory.budget": f"{budget}B"}
        sides["Gesso"].append(workload.gesso(settings))
    workload.require_same_work(sides["Gesso"][0].updates[0], sides["peer"][0].updates[0])
    report(workload, sides, workload.plan({})["flops"])
    print(f"  The budget was {budget / 2**30:.3f} GiB, and Gesso chose {workload.plan(settings)['levers']}")


def start_up(args: argparse.Namespace) -> None:
    """What a new bucket's first step costs, and how long the first step waits."""
    workload = Workload(args, "flux1")
    settings = {
        "data.0.path": "photographs",
        "data.0.repeats": 1,
        "train.batch_size": 1,
        "train.steps": 18,
        "compile.name": "fused",
    }
    workload.gesso(settings | {"train.steps": 1})
    turn = workload.gesso(settings)
    by_picture: dict[str, list[float]] = {}
    for update in turn.updates:
        by_picture.setdefault(update["samples"][0], []).append(update["seconds"])
    firsts = [seconds[0] / statistics.fmean(seconds[1:]) for seconds in list(by_picture.values())[1:]]
    print(f"\n{workload.title}, in {len(workload.plan(settings)['buckets'])} buckets")
    print(
        f"  The first step starts after {turn.seconds_to_start - turn.updates[0]['seconds']:.1f} s, "
        "weight reading included"
    )
    print(f"  An image's first step against its later ones: {spread(firsts)}")

"""Runs steps under enforced budgets, and compares each peak with the plan's. Nothing here is timed."""

import argparse
import itertools
import json
import random
import shutil
import sys
from pathlib import Path
from typing import Any

from bench.processes import gib, run
from bench.workload import SIZES, Workload
from tools.programs import GESSO, held_bytes, read_metrics, set_flags

MEMORY_SETTINGS: dict[str, list[Any]] = {
    "memory.recompute": ["none", 1, "all"],
    "memory.offload_inputs": [False, True],
    "memory.stream": ["none", 2, "all"],
    "memory.offload_optimizer": [False, True],
    "memory.quantize": ["none", "int8"],
    "train.batch_size": [1, 2],
    "compile.name": ["fused", "eager"],
}
# The release, its depth, the budget in GiB, and more settings.
FULL: dict[str, Any] = {"adapter.name": "none", "optimizer.name": "adafactor", "train.weights": "bf16"}
LARGE: list[tuple[str, str, int, dict[str, Any]]] = [
    ("sdxl-base", "", 8, {}),
    ("flux2-klein-base-4b", "", 8, {"train.steps": 3, "data.0.resolution": 256}),
    ("flux1-dev", "", 6, {"memory.quantize": "auto"}),
    ("flux2-klein-base-9b", "", 6, {"memory.quantize": "auto"}),
    ("flux2-dev", "1,1", 12, {"memory.quantize": "auto"}),
    ("sdxl-base", "1,2", 10, FULL),
    ("flux2-klein-base-9b", "1,1", 16, FULL),
]


def forecasts(args: argparse.Namespace) -> None:
    rng, errors = random.Random(0), []
    plans = [dict(zip(MEMORY_SETTINGS, values, strict=True)) for values in itertools.product(*MEMORY_SETTINGS.values())]
    print("\nThe forecast against the measured peak, at real width", flush=True)
    for family, count in zip(SIZES["cpu"], (2, 12, 8, 8), strict=True):
        workload = Workload(args, family)
        for chosen in rng.sample(plans, count):
            settings = chosen | {
                "train.steps": 1,
                "data.0.repeats": 2,
                "train.global_batch": 2,
                "data.0.resolution": 128,
                "model.max_tokens": 32,
            }
            if family == "sd3" and chosen["memory.quantize"] == "none":
                settings |= FULL | {
                    "memory.offload_optimizer": chosen["memory.offload_optimizer"] or chosen["memory.stream"] != "none"
                }
            planned = workload.plan(settings)["peak_bytes"]
            errors.append(held_bytes(workload.gesso(settings).updates[0]) / planned - 1)
            print(
                f"  {family:6}{planned / 2**20:8.0f} MiB {errors[-1]:+7.2%}  "
                f"{settings.get('adapter.name', 'lora')} {list(chosen.values())}",
                flush=True,
            )
    print(f"  In {len(errors)} plans the peak was from {min(errors):+.2%} to {max(errors):+.2%} off the forecast")


def large_models(args: argparse.Namespace) -> None:
    precision = "bf16" if args.device != "cpu" or "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "fp32"
    print(f"\nSteps in {precision} under an enforced budget", flush=True)
    photographs = Workload(args, "flux2").folder / "square"
    for release, depth, budget, more in LARGE:
        folder = args.work / "large"
        shutil.rmtree(folder, ignore_errors=True)
        run(
            [
                sys.executable,
                "-m",
                "tools.standin",
                folder / "model",
                "--release",
                release,
                "--real-width",
                "--dtype",
                "bf16",
                *(["--depth", depth] if depth else []),
            ]
        )
        (folder / "gesso.toml").write_text(
            'model.path = "model"\ncache.dir = "cache"\noutput.dir = "run"\ntrain.steps = 1\n'
        )
        settings = {
            "data.0.path": photographs,
            "data.0.resolution": 512,
            "model.max_tokens": 64,
            "train.device": args.device,
            "train.precision": precision,
            "memory.budget": f"{budget}GiB",
        }
        run([GESSO, "train", folder / "gesso.toml", *set_flags(settings | more)])
        plan, updates = json.loads((folder / "run/plan.json").read_text()), read_metrics(folder / "run")
        peak = max(map(held_bytes, updates))
        chosen = {name: value for name, value in plan["levers"].items() if value}
        print(
            f"  {release}, depth {depth or 'all'}, {plan['adapter']['name']}: {gib(peak)} of {budget}, "
            f"planned {gib(plan['peak_bytes'])}; {chosen}",
            flush=True,
        )
    shutil.rmtree(folder)

"""Compares the plan's times with real runs: calculated at first, and then measured, for another resolution."""

import argparse
import json
import shutil
import statistics
import sys
from typing import Any

from bench.processes import run
from bench.workload import SIZES, Workload
from tools.programs import GESSO, read_metrics

TOLERANCE = 0.25
# So that all families take five minutes on two cores.
CPU_DEPTHS = {
    "sdxl": "1,1",
    "sd3": "2",
    "flux1": "1,1",
    "flux2": "1,1",
    "sd15": "",
    "z-image": "1,1",
    "krea2": "1,0",
    "anima": "2",
    "qwen-image": "2",
}


def compare(workload: Workload, settings: dict[str, Any], timing: str) -> list[float]:
    """Plans and trains with nothing encoded, prints a row, and returns the errors for a step and for the run."""
    environment = {"XDG_CACHE_HOME": str(workload.folder / "home")}
    shutil.rmtree(workload.folder / "cache", ignore_errors=True)
    plan = json.loads(run([GESSO, "plan", "--json", *workload.config(settings)], environment).printed)
    if plan["timing"] != timing:
        sys.exit(f"The plan says {plan['timing']}, and should say {timing}.")
    whole = run([GESSO, "train", *workload.config(settings)], environment).seconds
    step = statistics.fmean(line["seconds"] for line in read_metrics(workload.folder / "run")[1:])
    pairs = (plan["seconds_per_update"], step), (plan["seconds"], whole)
    figures = "".join(f"{planned:9.2f}{real:8.2f}{planned / real - 1:+7.0%}" for planned, real in pairs)
    print(f"  {workload.release:21}{settings['data.0.resolution']:5} px  {timing:11}{figures}", flush=True)
    return [planned / real - 1 for planned, real in pairs]


def benchmark(args: argparse.Namespace) -> None:
    on_cpu = args.device == "cpu"
    workloads = [Workload(args, family, CPU_DEPTHS[family] if on_cpu else None) for family in SIZES["cpu"]]
    print(f"\n{'The plan against a run, in seconds':44}{'a step':>9}{'real':>8}{'the run':>16}{'real':>8}", flush=True)
    errors = []
    for workload in workloads:
        shutil.rmtree(workload.folder / "home", ignore_errors=True)
        first = 256 if on_cpu else workload.resolution
        settings: dict[str, Any] = {"sample.prompts": ["a cat"], "train.steps": 4 if on_cpu else 200}
        if on_cpu:
            settings |= {"sample.size": "64x64", "sample.steps": 1, "model.max_tokens": min(workload.tokens, 128)}
        errors += compare(workload, settings | {"data.0.resolution": first}, "calculated")
        errors += compare(workload, settings | {"data.0.resolution": first * 3 // 4}, "measured")
    misses = sum(abs(error) > TOLERANCE for error in errors)
    print(f"  From {min(errors):+.0%} to {max(errors):+.0%}; {misses} of {len(errors)} are beyond {TOLERANCE:.0%}")

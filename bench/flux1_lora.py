"""Times a FLUX.1 LoRA update in Gesso and in diffusers + PEFT, in turns, on a stand-in of the real width.

Both sides get the same weights, photographs, noise, timesteps, targets and precision, and the same LibTorch.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.photographs import write_photographs
from tools.programs import GESSO, PROBE, read_metrics, set_flags

RANK = 16
# PyTorch's switch for huge pages, which Gesso's own allocator uses too.
PEER_ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1"}
SIZES = {
    "cpu": {"depth": "1,2", "resolution": 256, "tokens": 256, "updates": 4, "precision": "fp32"},
    "cuda": {"depth": "3,6", "resolution": 1024, "tokens": 512, "updates": 18, "precision": "bf16"},
}


@dataclass
class Turn:
    """One process's run."""

    updates: list[dict[str, Any]]
    peak_bytes: int

    def seconds(self, warm_up: int) -> float:
        return statistics.fmean(update["seconds"] for update in self.updates[warm_up:])


def run(command: list[Any], environment: dict[str, str] | None = None) -> tuple[str, int]:
    """What the command printed, and its largest resident size."""
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=printed, stderr=log, env=os.environ | (environment or {}))
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        printed.seek(0)
        log.seek(0)
        if process.returncode != 0:
            sys.exit(f"{command[0]} failed:\n{log.read()}")
        return printed.read(), usage.ru_maxrss * 1024


class Benchmark:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args, self.work = args, work
        self.on_cpu = args.device == "cpu"
        standin = ["--real-width", "--depth", args.depth, "--dtype", args.precision]
        run([sys.executable, "-m", "tools.standin", work / "model", *standin])
        write_photographs(work / "photographs")
        (work / "gesso.toml").write_text('model.path = "model"\ndata = [{ path = "photographs" }]\ncache.dir = "cache"\n')
        self.config = [
            work / "gesso.toml",
            *set_flags(
                {
                    "model.max_tokens": args.tokens,
                    "adapter.rank": RANK,
                    "data.0.resolution": args.resolution,
                    "train.steps": args.updates,
                    "train.device": args.device,
                    "train.precision": args.precision,
                    "memory.recompute": args.recompute,
                }
            ),
        ]
        self.plan = json.loads(run([GESSO, "plan", "--json", *self.config])[0])
        run([PROBE, "batches", work / "batches.safetensors", "plan", *self.config])  # this fills the cache too

    def turn(self, updates: list[dict[str, Any]], resident: int) -> Turn:
        return Turn(updates, resident if self.on_cpu else max(update["peak_bytes"] for update in updates))

    def gesso(self, number: int) -> Turn:
        folder = self.work / f"run-{number}"
        _, resident = run([GESSO, "train", *self.config, *set_flags({"output.dir": folder})])
        return self.turn(read_metrics(folder), resident)

    def peer(self) -> Turn:
        options = [f"--{name}={getattr(self.args, name)}" for name in ("device", "precision", "recompute")]
        files = [self.work / "model", self.work / "batches.safetensors"]
        printed, resident = run([sys.executable, "-m", "bench.peer", *files, f"--rank={RANK}", *options], PEER_ENVIRONMENT)
        return self.turn([json.loads(line) for line in printed.splitlines()], resident)


def report(bench: Benchmark, ours: list[Turn], theirs: list[Turn]) -> None:
    # The up matrices start at zero, so the first losses agree if both sides really do the same work.
    first = ours[0].updates[0]["loss"], theirs[0].updates[0]["loss"]
    if abs(first[0] / first[1] - 1) > (1e-4 if bench.args.precision == "fp32" else 3e-2):
        sys.exit(f"The first losses differ ({first[0]} and {first[1]}), so the times cannot be compared.")

    warm_up = max(1, bench.args.updates // 3)
    print(f"\n{'':18}{'s/update':>10}{'each turn':>26}{'peak resident' if bench.on_cpu else 'peak allocated':>17}")
    for name, turns in (("Gesso", ours), ("diffusers + PEFT", theirs)):
        seconds = [turn.seconds(warm_up) for turn in turns]
        each = " ".join(f"{value:.3f}" for value in seconds)
        peak = max(turn.peak_bytes for turn in turns) / 2**30
        print(f"{name:18}{statistics.median(seconds):10.3f}{each:>26}{peak:13.2f} GiB")
    ratios = [peer.seconds(warm_up) / gesso.seconds(warm_up) for gesso, peer in zip(ours, theirs, strict=True)]
    print(f"\nGesso runs at {statistics.median(ratios):.2f} times the peer's speed ({min(ratios):.2f} to {max(ratios):.2f}).")
    counted = max(update["peak_bytes"] for update in ours[0].updates)
    print(f"Its tensors peaked at {counted / 2**30:.3f} GiB; the plan said {bench.plan['peak_bytes'] / 2**30:.3f} GiB.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N; it decides the other defaults")
    parser.add_argument("--depth", help="double and single blocks, as in 19,38")
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--updates", type=int, help="in each turn; the first third is not timed")
    parser.add_argument("--precision", choices=["fp32", "bf16"])
    parser.add_argument("--recompute", choices=["none", "all"], default="none")
    parser.add_argument("--turns", type=int, default=3)
    parser.set_defaults(**SIZES["cpu" if parser.parse_args().device == "cpu" else "cuda"])
    args = parser.parse_args()

    print(f"FLUX.1 at real width, rank {RANK}, batch 1:", ", ".join(f"{k} {v}" for k, v in vars(args).items()), flush=True)
    with tempfile.TemporaryDirectory() as work:
        bench = Benchmark(args, Path(work))
        turns = [(bench.gesso(number), bench.peer()) for number in range(args.turns)]
        report(bench, [ours for ours, _ in turns], [theirs for _, theirs in turns])


if __name__ == "__main__":
    main()

"""A stand-in of a release's real width, with photographs and a config, which both sides train on."""

import argparse
import json
import shutil
import statistics
import sys
from dataclasses import dataclass
from typing import Any

from bench.alternation import Stepper
from bench.processes import peer_environment, run
from tools.photographs import write_photographs
from tools.programs import GESSO, PROBE, read_metrics, set_flags

RANK = 16
# The release, its depth (all of it if empty), the resolution, the text tokens and the batch.
SIZES: dict[str, dict[str, tuple[str, str, int, int, int]]] = {
    "cpu": {
        "sdxl": ("sdxl-base", "", 384, 77, 1),
        "sd3": ("sd3.5-medium", "4", 384, 179, 1),
        "flux1": ("flux1-dev", "1,2", 256, 256, 1),
        "flux2": ("flux2-klein-base-4b", "1,2", 256, 256, 1),
        "sd15": ("sd1.5", "", 384, 77, 1),
        "z-image": ("z-image", "2,1", 256, 512, 1),
        "krea2": ("krea2-raw", "1,0", 512, 512, 1),
        "anima": ("anima", "4", 384, 512, 1),
        "qwen-image": ("qwen-image", "3", 256, 512, 1),
    },
    "cuda": {
        "sdxl": ("sdxl-base", "", 1024, 77, 1),
        "sd3": ("sd3.5-medium", "", 1024, 256, 3),
        "flux1": ("flux1-dev", "5,10", 512, 512, 6),
        "flux2": ("flux2-klein-base-4b", "", 512, 512, 2),
        "sd15": ("sd1.5", "", 512, 77, 8),
        "z-image": ("z-image", "", 512, 512, 1),
        "krea2": ("krea2-raw", "", 512, 512, 1),
        "anima": ("anima", "", 1024, 512, 1),
        "qwen-image": ("qwen-image", "20", 512, 512, 1),
    },
}
CAPTION = " ".join(8 * ["a photo of a cat"])  # 40 tokens


@dataclass
class Turn:
    """One process's run."""

    updates: list[dict[str, Any]]
    resident_bytes: int
    seconds_to_start: float  # until the first step had ended

    def seconds(self) -> float:
        """The first third is not timed."""
        return statistics.fmean(update["seconds"] for update in self.updates[max(1, len(self.updates) // 3) :])


class Workload:
    def __init__(self, args: argparse.Namespace, family: str, depth: str | None = None) -> None:
        self.args, self.on_cpu = args, args.device == "cpu"
        self.release, usual, self.resolution, self.tokens, self.batch = SIZES["cpu" if self.on_cpu else "cuda"][family]
        depth = usual if depth is None else depth
        self.precision = "fp32" if self.on_cpu else "bf16"
        self.title = (
            f"{self.release} at real width, depth {depth or 'all'}, {self.resolution} px, batch {self.batch}, "
            f"{self.precision}, rank {RANK}"
        )
        self.folder = args.work / f"{family}-{depth}"
        self.model = self.folder / "model"
        if not any(self.model.glob("*model_index.json")):
            run(
                [
                    sys.executable,
                    "-m",
                    "tools.standin",
                    self.model,
                    "--release",
                    self.release,
                    "--real-width",
                    "--dtype",
                    "bf16",
                    *(["--depth", depth] if depth else []),
                ]
            )
        write_photographs(self.folder / "photographs")
        (self.folder / "square").mkdir(exist_ok=True)
        for file in self.folder.glob("photographs/astronaut.*"):  # one shape, so that a compiled peer compiles once
            shutil.copy(file, self.folder / "square")
        (self.folder / "square/astronaut.txt").write_text(CAPTION)
        (self.folder / "gesso.toml").write_text(
            'model.path = "model"\ndata = [{ path = "square" }]\ncache.dir = "cache"\n'
        )
        self.settings = {
            "model.max_tokens": self.tokens,
            "adapter.rank": RANK,
            "data.0.resolution": self.resolution,
            "data.0.repeats": self.batch,
            "train.batch_size": self.batch,
            "train.steps": args.updates,
            "train.device": args.device,
            "train.precision": self.precision,
            "output.dir": "run",
        }

    def config(self, settings: dict[str, Any] | None = None) -> list[Any]:
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        return [self.folder / "gesso.toml", *set_flags(self.settings | (settings or {}))]

    def plan(self, settings: dict[str, Any]) -> Any:
        return json.loads(run([GESSO, "plan", "--json", *self.config(settings)]).printed)

    def write_batches(self) -> None:
        """For the peer. It fills Gesso's cache too."""
        run([PROBE, "batches", self.folder / "batches.safetensors", "plan", *self.config()])

    def gesso(self, settings: dict[str, Any]) -> Turn:
        finished = run([GESSO, "train", *self.config(settings)])
        updates = read_metrics(self.folder / "run")
        first_ended = (self.folder / "run/metrics.jsonl").stat().st_mtime - sum(
            update["seconds"] for update in updates[1:]
        )
        return Turn(updates, finished.resident_bytes, first_ended - finished.started)

    def peer_command(self, *flags: str) -> list[Any]:
        options = [
            f"--device={self.args.device}",
            f"--precision={self.precision}",
            f"--rank={RANK}",
            f"--tokens={self.tokens}",
        ]
        return [sys.executable, "-m", "bench.peer", self.model, self.folder / "batches.safetensors", *options, *flags]

    def peer(self, *flags: str) -> Turn:
        finished = run(self.peer_command(*flags), peer_environment())
        updates = [json.loads(line) for line in finished.printed.splitlines()]
        return Turn(updates, finished.resident_bytes, updates[0]["ended"] - finished.started)

    def steppers(self, settings: dict[str, Any]) -> dict[str, Stepper]:
        sides = {"Gesso": Stepper([GESSO, "train", *self.config(settings)], {}, self.folder / "run/metrics.jsonl")}
        for name, flags in {"peer": [], "peer, our products": ["--same-products"]}.items():
            steps = self.folder / f"{name}.jsonl"
            sides[name] = Stepper(self.peer_command(*flags), peer_environment(), steps, prints_steps=True)
        return sides

    def require_same_work(self, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
        """The up matrices start at zero, so the first losses agree if both sides really do the same work."""
        first = ours["loss"], theirs["loss"]
        if abs(first[0] / first[1] - 1) > (1e-4 if self.on_cpu else 3e-2):
            sys.exit(f"The first losses differ ({first[0]} and {first[1]}), so the times cannot be compared.")

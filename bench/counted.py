"""What a step puts on the mock GPU: a rank-16 LoRA at 1024 px, batch 1 and bf16, on a hollow denoiser."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from PIL import Image

from tools import mock_gpu
from tools.programs import GESSO, ROOT, read_metrics, set_flags
from tools.standin import sizes
from tools.standin.releases import write_standin

RELEASES = {"sdxl": "sdxl-base", "sd3": "sd3.5-medium", "flux1": "flux1-dev", "flux2": "flux2-klein-base-4b"}
CONFIG = """model.path = "model"
data = [{ path = "images", resolution = 1024 }]
cache.dir = "cache"
adapter.rank = 16
train = { device = "cuda", precision = "bf16", batch_size = 1 }
output.dir = "run"
memory = { stream = "none", recompute = "none", save_in_background = false }
"""
# Every side fits in this without gradient checkpointing.
CARD = {"card": "H100", "mib": 160 << 10, "hollow": 1}


class Job:
    def __init__(self, folder: Path, family: str, depth: tuple[int, ...] = ()) -> None:
        """The encoders and the VAE have the real widths where the denoiser meets them, and are otherwise tiny."""
        self.folder, self.family = folder, family
        thin = {"intermediate_size": 8}
        small = sizes.changed(
            sizes.real(RELEASES[family], depth),
            vae={"block_out_channels": (32, 32, 32, 32), "layers_per_block": 1},
            clip_l=thin,
            clip_g=thin,
            t5={"num_heads": 1, "d_ff": 8},
        )
        write_standin(folder / "model", RELEASES[family], small, hollow=True)
        (folder / "images").mkdir(exist_ok=True)
        Image.new("RGB", (1024, 1024), "teal").save(folder / "images/wall.png")
        (folder / "images/wall.txt").write_text("a wall")
        (folder / "gesso.toml").write_text(CONFIG)

    def on_mock(self, *command: Any) -> subprocess.CompletedProcess[str]:
        environment = os.environ | mock_gpu.environment(self.folder, **CARD) | {"GESSO_NO_FALLBACK": "1"}
        done = subprocess.run(list(map(str, command)), env=environment, cwd=ROOT, capture_output=True, text=True)
        if "mock GPU: " in done.stderr:
            raise RuntimeError(done.stderr)
        return done

    def train(self, steps: int, settings: dict[str, Any]) -> Counter[str]:
        """All gradients are zero, so the run ends by refusing to export."""
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        done = self.on_mock(GESSO, "train", self.folder / "gesso.toml", *set_flags(settings | {"train.steps": steps}))
        if "No step changed the weights" not in done.stderr:
            raise RuntimeError(done.stderr)
        return mock_gpu.read_record(self.folder)

    def gesso(self, settings: dict[str, Any] | None = None) -> Counter[str]:
        """The difference between a run of three steps and one of two, both with a warm cache."""
        settings = settings or {}
        self.on_mock(GESSO, "cache", self.folder / "gesso.toml", *set_flags(settings | {"train.steps": 3}))
        before, after = (self.train(steps, settings) for steps in (2, 3))
        counts = after - before
        counts["peak bytes"] = read_metrics(self.folder / "run")[-1]["reserved_bytes"]
        return counts

    def plan(self, settings: dict[str, Any]) -> Any:
        flags = set_flags(settings | {"train.steps": 3})
        return json.loads(self.on_mock(GESSO, "plan", "--json", self.folder / "gesso.toml", *flags).stdout)

    def peer(self, *flags: str) -> Counter[str]:
        done = self.on_mock(sys.executable, "-m", "bench.counted_peer", self.folder / "model", self.family, *flags)
        if done.returncode != 0:
            raise RuntimeError(done.stderr)
        return Counter(json.loads(done.stdout.splitlines()[-1]))


def total(counts: Counter[str], measure: str) -> int:
    """Of "bytes" or "flops"."""
    return sum(amount for key, amount in counts.items() if key.startswith(f"{measure} in "))

"""Times a whole job, from the command line to the exported file: an SDXL LoRA with both text encoders trained,
shuffled captions and mixed buckets. Run as a module, this is the peer's side of it."""

import argparse
import json
import random
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft.utils import get_peft_model_state_dict
from PIL import Image, ImageOps

from bench.processes import gib, run, run_peer, spread
from bench.workload import RANK, Workload
from tools.photographs import CAPTIONS
from tools.programs import GESSO
from tools.reference import trained
from tools.reference.families import load_reference


def benchmark(args: argparse.Namespace) -> None:
    workload = Workload(args, "sdxl")
    resolution, steps = (256, 6) if workload.on_cpu else (1024, 120)
    settings: dict[str, Any] = {
        "data.0.path": "tagged",
        "data.0.resolution": resolution,
        "data.0.captions.shuffle": True,
        "train.steps": steps,
    }
    settings |= {"adapter.text_encoders": True, "optimizer.name": "adamw8bit", "cache.dir": "job-cache"}
    folder = shutil.copytree(workload.folder / "photographs", workload.folder / "tagged", dirs_exist_ok=True)
    for name, caption in CAPTIONS.items():
        (folder / name).with_suffix(".txt").write_text(", ".join(caption.replace(",", "").split()))
    buckets = [(bucket["width"], bucket["height"]) for bucket in workload.plan(settings)["buckets"]]
    print(
        f"\nA whole SDXL job: {steps} steps at {resolution} px in {len(buckets)} buckets, with cold caches",
        flush=True,
    )
    ours, theirs = [], []
    for _ in range(args.turns):
        shutil.rmtree(workload.folder / "job-cache", ignore_errors=True)
        ours.append(run([GESSO, "train", *workload.config(settings)]))
        theirs.append(run_peer("bench.job", workload.folder, args.device, steps, json.dumps(buckets)))
    for name, turns in (("Gesso", ours), ("peer", theirs)):
        print(
            f"  {name:8}{spread([turn.seconds for turn in turns])} s, "
            f"{gib(max(turn.resident_bytes for turn in turns))} resident"
        )
    print(f"  Speed against the peer: {spread([peer.seconds / own.seconds for own in ours for peer in theirs])}")


def encode(reference: Any, file: Path, buckets: list[list[int]]) -> tuple[Any, Any, Any]:
    picture = Image.open(file).convert("RGB")
    width, height = min(buckets, key=lambda size: abs(size[0] / size[1] - picture.width / picture.height))
    pixels = torch.from_numpy(np.array(ImageOps.fit(picture, (width, height)))).permute(2, 0, 1)[None] / 127.5 - 1
    with torch.no_grad():
        mean, deviation = reference.posterior(pixels.to(reference.denoiser.device, reference.denoiser.dtype))
    return mean.float(), deviation.float(), torch.tensor([[picture.height, picture.width, 0.0, 0.0, height, width]])


def peer_job(folder: Path, device: str, steps: int, buckets: list[list[int]]) -> None:
    """It has PyTorch's fused AdamW, which is faster than an 8-bit one."""
    reference = load_reference(folder / "model", torch.float32 if device == "cpu" else torch.bfloat16)
    reference.pipeline.to(device)
    files = [folder / "tagged" / name for name in CAPTIONS]
    cached = [(encode(reference, file, buckets), file.with_suffix(".txt").read_text().split(", ")) for file in files]
    trained.add_lora(reference, RANK, RANK, text_encoders=True)
    parameters = trained.trained_parameters(reference)
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    for step in range(steps):
        (mean, deviation, geometry), tags = cached[step % len(cached)]
        batch = {
            "latents": torch.normal(mean, deviation),
            "noise": torch.randn_like(mean),
            "time": torch.randint(1000, (1,)),
        }
        reference.accumulate(
            [batch | {"geometry": geometry, "pictures": torch.tensor([0])}],
            77,
            [", ".join(random.sample(tags, len(tags)))],
        )
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    parts = trained.networks(reference, text_encoders=True)
    reference.pipeline.save_lora_weights(
        folder / "run", **{f"{name}_lora_layers": get_peft_model_state_dict(part) for name, part in parts.items()}
    )


if __name__ == "__main__":
    peer_job(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), json.loads(sys.argv[4]))

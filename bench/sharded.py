"""Times a full fine-tune under two-rank FSDP, in Gesso and in PyTorch's FSDP2 on the diffusers model, and compares each
rank's memory with the plan's. Run as a module under torchrun, this is the peer's side."""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from bench.processes import gib, run_peer, spread
from bench.workload import Turn, Workload
from tools.programs import held_bytes
from tools.reference.dumps import read_updates
from tools.reference.families import load_reference

RANKS = 2


def benchmark(args: argparse.Namespace) -> None:
    if args.device != "cpu" and torch.cuda.device_count() < RANKS:
        print(f"\nFSDP is skipped: it needs {RANKS} GPUs")
        return
    workload = Workload(args, "sd3")
    workload.settings |= {
        "adapter.name": "none",
        "data.0.repeats": 4 * workload.batch,
        "train.global_batch": RANKS * workload.batch,
    }
    workload.settings |= {
        "memory.recompute": "none",
        "memory.stream": "none",
        "memory.offload_optimizer": False,
        "distributed.strategy": "fsdp",
    }
    if workload.on_cpu:
        workload.settings["data.0.resolution"] = 256
    workload.write_batches()
    print(
        f"\n{workload.release}, all weights, {workload.settings['data.0.resolution']} px, under FSDP on {RANKS} ranks",
        flush=True,
    )
    ours, theirs = [], []
    for _ in range(args.turns):
        ours.append(workload.gesso({"distributed.nproc": RANKS}))
        launch = ["--nproc-per-node", RANKS, "--master-addr", "127.0.0.1", "-m", "bench.sharded"]
        finished = run_peer("torch.distributed.run", *launch, workload.folder, args.device, workload.tokens)
        theirs.append(
            Turn(
                [json.loads(line) for line in finished.printed.splitlines() if line.startswith("{")],
                finished.resident_bytes,
                0,
            )
        )
    workload.require_same_work(ours[0].updates[0], theirs[0].updates[0])
    for name, turns in (("Gesso", ours), ("FSDP2", theirs)):
        print(
            f"  {name:8}{spread([turn.seconds() for turn in turns])} s/step, "
            f"{gib(max(turn.resident_bytes for turn in turns))} resident in a rank"
        )
    print(
        f"  Speed against FSDP2: {spread([peer.seconds() / own.seconds() for own in ours for peer in theirs])}",
        flush=True,
    )

    for count in range(1, 5 if workload.on_cpu else torch.cuda.device_count() + 1):
        settings: dict[str, Any] = {
            "distributed.nproc": count,
            "train.global_batch": count * workload.batch,
            "train.steps": 1,
            "data.0.resolution": 128,
            "memory.budget": "64GiB",
        }
        plan, peak = workload.plan(settings), held_bytes(workload.gesso(settings).updates[0])
        parts = plan["phases"]["update"]["device"]
        sharded = parts["weights"] + parts["gradients"] + parts["optimizer"]
        print(
            f"  {count} ranks at 128 px: {gib(peak)} in each, planned {gib(plan['peak_bytes'])}, "
            f"of which {gib(sharded)} are weights, gradients and state",
            flush=True,
        )


def peer(folder: Path, device: str, tokens: int) -> None:
    rank = int(os.environ["RANK"])
    mesh = init_device_mesh(device, (RANKS,))
    reference = load_reference(folder / "model", torch.float32, only_denoiser=True)
    denoiser = reference.denoiser.requires_grad_()
    policy = MixedPrecisionPolicy(torch.float32 if device == "cpu" else torch.bfloat16, torch.float32)
    for module in (*denoiser.transformer_blocks, denoiser):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(denoiser.parameters(), lr=1e-4, fused=True)
    for passes in read_updates(folder / "batches.safetensors"):
        start = time.perf_counter()
        loss = reference.accumulate(passes[rank::RANKS], tokens).to(device)
        torch.nn.utils.clip_grad_norm_(denoiser.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.distributed.all_reduce(loss)
        if rank == 0:
            print(json.dumps({"loss": loss.item() / RANKS, "seconds": time.perf_counter() - start}), flush=True)
    torch.distributed.barrier()
    os._exit(0)  # taking Gloo down from Python sometimes aborts


if __name__ == "__main__":
    peer(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))

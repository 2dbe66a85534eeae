"""The peer's side of the benchmark: trains a LoRA with diffusers + PEFT, and prints each update as a JSON line."""

import argparse
import json
import time
from pathlib import Path

import torch
from diffusers import FluxTransformer2DModel

from tools import reference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("batches", type=Path, help="what gesso-probe wrote")
    parser.add_argument("--device", required=True)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    parser.add_argument("--recompute", choices=["none", "all"], required=True)
    args = parser.parse_args()

    dtype = torch.float32 if args.precision == "fp32" else torch.bfloat16
    transformer = FluxTransformer2DModel.from_pretrained(args.model / "transformer", torch_dtype=dtype).to(args.device)
    reference.add_lora(transformer, args.rank, args.rank)
    if args.recompute == "all":
        transformer.enable_gradient_checkpointing()
    trained = [parameter for parameter in transformer.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)

    for passes in reference.read_updates(args.batches):
        start = time.perf_counter()
        loss = reference.accumulate(transformer, passes)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        line = {"loss": loss.item(), "seconds": time.perf_counter() - start}  # item() waits for the device
        if args.device != "cpu":
            line["peak_bytes"] = torch.cuda.max_memory_allocated(args.device)
        print(json.dumps(line))


if __name__ == "__main__":
    main()

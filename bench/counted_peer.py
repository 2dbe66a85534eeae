"""The peer's side of the counts: diffusers + PEFT on the mock GPU. It prints the record of its second step."""

import argparse
import ctypes
import json
from collections import Counter
from pathlib import Path

import diffusers
import torch

from tools.reference import trained
from tools.reference.families import FAMILIES

# Of the latents, the text, and the pooled text.
SHAPES = {
    "sdxl": [(4, 128, 128), (77, 2048), (1280,)],
    "sd3": [(16, 128, 128), (333, 4096), (2048,)],
    "flux1": [(16, 128, 128), (512, 4096), (768,)],
    "flux2": [(128, 64, 64), (512, 7680), (1,)],
}


def record() -> Counter[str]:
    read = ctypes.CDLL("libcuda.so.1").mock_gpu_record
    read.restype = ctypes.c_char_p
    return Counter(json.loads(read()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("family", choices=SHAPES)
    parser.add_argument("--checkpointing", action="store_true")
    args = parser.parse_args()

    index = json.loads((args.model / "model_index.json").read_text())
    part = "unet" if "unet" in index else "transformer"
    kind = getattr(diffusers, index[part][1])
    with torch.device("meta"):
        denoiser = kind.from_config(kind.load_config(args.model / part))
    torch.nn.Module.to(denoiser, torch.bfloat16).to_empty(device="cuda")
    parts = {name: None for name in index if name.startswith(("text_encoder", "tokenizer", "vae"))} | {part: denoiser}
    reference = FAMILIES[index["_class_name"]](diffusers.DiffusionPipeline.from_pretrained(args.model, **parts))
    trained.add_lora(reference, 16, 16)
    if args.checkpointing:
        denoiser.enable_gradient_checkpointing()
    parameters = trained.trained_parameters(reference)
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)

    latents, text, pooled = (
        torch.zeros(1, *shape, device="cuda", dtype=torch.bfloat16) for shape in SHAPES[args.family]
    )
    batch = {
        name: torch.ones(shape, device="cuda") for name, shape in {"time": 1, "guidance": 1, "geometry": (1, 6)}.items()
    }
    for _ in range(2):
        before = record()
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", dtype=torch.bfloat16):
            prediction = reference.denoise(latents, batch, text, pooled)
        loss = torch.nn.functional.mse_loss(prediction.float(), latents.float())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    print(json.dumps((record() - before) | Counter({"peak bytes": torch.cuda.max_memory_reserved()})))


if __name__ == "__main__":
    main()

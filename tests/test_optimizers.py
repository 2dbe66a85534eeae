"""Optimizers and schedules follow their references."""

import pytest
import torch
from diffusers.optimization import get_scheduler
from parity import LIMIT, TOKENS, UPDATE, twin
from safetensors.torch import load_file
from support import Project, column, relative_error

from tools.reference.dumps import read_updates, under
from tools.reference.trained import trained_parameters


def test_a_whole_run_follows_pytorch(standin, tmp_path):
    """Accumulation, clipping, AdamW and the schedule together, through `gesso train` to the exported file."""
    model, steps, rate, max_norm = standin("flux1-dev"), 8, 2e-3, 0.02
    project = Project(tmp_path, model)
    settings = UPDATE | {"train.steps": steps, "train.global_batch": 4, "train.max_grad_norm": max_norm}
    settings |= {"optimizer.lr": rate, "optimizer.weight_decay": 0.5, "optimizer.betas": [0.8, 0.9]}
    settings |= {"scheduler.name": "cosine", "scheduler.warmup_steps": 2}
    metrics = project.train(settings)
    dump = project.probe("gradients", settings)

    reference, _ = twin(model, under(load_file(dump), "initial"), settings)
    trained = trained_parameters(reference)
    optimizer = torch.optim.AdamW(trained, lr=rate, weight_decay=0.5, betas=(0.8, 0.9))
    schedule = get_scheduler("cosine", optimizer, None, 2, steps)
    for line, passes in zip(metrics, read_updates(dump), strict=True):
        assert line["lr"] == pytest.approx(schedule.get_last_lr()[0], rel=1e-12)
        assert line["loss"] == pytest.approx(reference.accumulate(passes, TOKENS).item(), rel=LIMIT)
        assert line["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(trained, max_norm).item(), rel=LIMIT)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert max(column(metrics, "grad_norm")) > max_norm

    exported = load_file(project.run / "exports/cat-000008.diffusers.safetensors")
    ours, theirs = [], []
    for path, layer in reference.denoiser.named_modules():
        if hasattr(layer, "lora_A"):
            up, down = (exported.pop(f"transformer.{path}.lora_{side}.weight") for side in "BA")
            ours.append((up @ down).flatten())
            theirs.append(layer.get_delta_weight("default").flatten())
    assert not exported
    assert relative_error(torch.cat(ours), torch.cat(theirs)) < LIMIT

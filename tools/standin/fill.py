"""A FLUX.1 Fill, from a stand-in for FLUX.1."""

import json
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch

from tools.standin.folder import randomise_constants


def as_pipeline(model: Path, name: str) -> Path:
    index = model / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_class_name": name}))
    return model


def write_fill(source: Path, model: Path, features: int = 16 + 16 + 256) -> Path:
    """A copy of a FLUX.1 whose denoiser takes so many features."""
    kind: Any = diffusers.FluxTransformer2DModel
    shutil.copytree(source, model)
    config = kind.load_config(source / "transformer")
    torch.manual_seed(0)
    wider = kind.from_config(config, in_channels=features, out_channels=config["in_channels"])
    randomise_constants(wider)
    wider.save_pretrained(model / "transformer")
    return as_pipeline(model, "FluxFillPipeline")

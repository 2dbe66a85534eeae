"""Reads what gesso-probe writes."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file

Tensors = dict[str, Any]


def under(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(f"{prefix}/"): value for name, value in tensors.items() if name.startswith(f"{prefix}/")}


def groups(tensors: Tensors) -> dict[str, Tensors]:
    """Splits names at their first slash."""
    return {head: under(tensors, head) for head in sorted({name.split("/")[0] for name in tensors})}


def read_updates(dump: Path) -> list[list[Tensors]]:
    """The passes of each update."""
    steps = groups(under(load_file(dump), "updates"))
    return [list(groups(steps[step]).values()) for step in sorted(steps, key=int)]

"""Finds the built programs, and reads what they write."""

import json
import os
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("GESSO_BUILD", ROOT / "build"))
GESSO = BUILD / "bin/gesso"
PROBE = BUILD / "bin/gesso-probe"
PRODUCT_OP = BUILD / "tests/libproduct_op.so"


def toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml_value(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return json.dumps(value, default=str, ensure_ascii=False)


def set_flags(settings: dict[str, Any]) -> list[str]:
    """Settings by dotted keys, as arguments for gesso."""
    return [word for key, value in settings.items() for word in ("--set", f"{key}={toml_value(value)}")]


def read_metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def held_bytes(update: dict[str, Any]) -> int:
    """What a line of the metrics has to set against the plan and the budget."""
    return int(update.get("reserved_bytes", update["peak_bytes"]))

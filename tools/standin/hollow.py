"""A release at its full size, whose weights are zeros in sparse files, and so take no disk."""

import json
import math
import re
import shutil
from pathlib import Path

TOKENIZERS = {"CLIP": "clip", "T5": "t5"}


def read_shapes(listing: Path) -> dict[str, list[int]]:
    """It has a line for each tensor: its name, a tab and its shape."""
    lines = (line.split("\t") for line in listing.read_text().splitlines())
    return {name: [int(size) for size in re.findall(r"\d+", sizes)] for name, sizes, *_ in lines}


def write_zeros(file: Path, shapes: dict[str, list[int]]) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text = text.ljust(math.ceil(len(text) / 8) * 8)
    with file.open("wb") as output:
        output.write(len(text).to_bytes(8, "little") + text)
        output.truncate(8 + len(text) + end)


def write_hollow(folder: Path, release: Path, tokenizers: Path) -> Path:
    """From the published data that docs/contributing.md describes. Every language model gets Qwen's tokenizer."""
    for config in release.rglob("*"):
        if config.is_file() and config.parent.name != "shapes" and ".index" not in config.name:
            copy = folder / config.relative_to(release)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(config, copy)
    for listing in (release / "shapes").iterdir():
        name = "model" if listing.stem.startswith("text_encoder") else "diffusion_pytorch_model"
        write_zeros(folder / listing.stem / f"{name}.safetensors", read_shapes(listing))
    [index] = folder.glob("*model_index.json")
    for part, entry in json.loads(index.read_text()).items():
        if "tokenizer" not in part:
            continue
        kind = next((name for start, name in TOKENIZERS.items() if entry[1].startswith(start)), "qwen")
        (folder / part).mkdir(exist_ok=True)
        for file in (tokenizers / kind).iterdir():
            if not (folder / part / file.name).exists():
                shutil.copyfile(file, folder / part / file.name)
    return folder

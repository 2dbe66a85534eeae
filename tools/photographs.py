"""Writes a small dataset of real photographs, from those that scikit-image ships.

python -m tools.photographs FOLDER
"""

import importlib.util
import shutil
import sys
from pathlib import Path

# By NASA, Stefan van der Walt, Rachel Michetti, SpaceX and the Middlebury stereo data set. skimage.data has the terms.
CAPTIONS = {
    "astronaut.png": "an astronaut in an orange suit smiles beside a flag",
    "chelsea.png": "a close photo of a tabby cat, looking past the camera",
    "coffee.png": "a cup of coffee with a spoon on a wooden table",
    "rocket.jpg": "a rocket stands on the launch pad at dusk",
    "motorcycle_left.png": "a red motorcycle parked in a garage",
    "hubble_deep_field.jpg": "many distant galaxies on a black sky",
}


def source_folder() -> Path:
    """The GPU bundle brings its own copy, so that it needs no scikit-image."""
    bundled = Path(__file__).parents[1] / "photographs"
    if bundled.is_dir():
        return bundled
    spec = importlib.util.find_spec("skimage")
    if not spec or not spec.origin:
        raise ModuleNotFoundError("The photographs come with scikit-image. Run ./dev build, and use .venv/bin/python.")
    return Path(spec.origin).parent / "data"


def write_photographs(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, caption in CAPTIONS.items():
        shutil.copy(source_folder() / name, folder)
        (folder / name).with_suffix(".txt").write_text(caption + "\n")
    return folder


if __name__ == "__main__":
    write_photographs(Path(sys.argv[1]))

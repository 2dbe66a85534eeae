"""Times planning on large datasets, and decoding beside Pillow."""

import argparse
import io
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from bench.processes import run, spread
from tools.photographs import CAPTIONS, source_folder
from tools.programs import GESSO, PROBE, ROOT

PHOTO, BUCKET, PHOTOS = (4032, 3024), (1152, 896), 24


def write_config(folder: Path, resolution: int) -> Path:
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    config = folder / "gesso.toml"
    config.write_text(
        f'model.path = "{ROOT / "demo/model"}"\ndata = [{{ path = "pictures", resolution = {resolution} }}]\n'
        'train = { epochs = 1, device = "cpu" }\ncache.dir = "cache"\n'
    )
    return config


def write_many_pictures(folder: Path, count: int) -> Path:
    """Thumbnails in a hundred shapes, so that decoding does not hide the rest."""
    config, photograph = write_config(folder, 64), Image.open(source_folder() / "coffee.png")
    files = [io.BytesIO() for _ in range(100)]
    for index, file in enumerate(files):
        photograph.resize((48 + index, 96)).save(file, "JPEG")
    for index in range(count):
        picture = folder / f"pictures/{index // 1000:04}/{index}.jpg"
        picture.parent.mkdir(exist_ok=True)
        picture.write_bytes(files[index % 100].getvalue() + str(index).encode())
        picture.with_suffix(".txt").write_text(f"a cup of coffee, number {index}")
    return config


def planning(args: argparse.Namespace) -> None:
    print("\nPlanning a dataset of small JPEGs, each with a caption file")
    for count in (10_000, 100_000):
        config = write_many_pictures(args.work / f"planning-{count}", count)
        time.sleep(3)  # files that have only just changed are never taken on trust
        first, again = (run([GESSO, "plan", config]) for _ in range(2))
        print(
            f"  {count:7,} images: {first.seconds:.1f} s and {first.resident_bytes >> 20} MiB; "
            f"again, unchanged: {again.seconds:.1f} s and {again.resident_bytes >> 20} MiB"
        )


def time_pillow(files: list[Path]) -> float:
    start = time.perf_counter()
    for file in files:
        picture = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        np.asarray(ImageOps.fit(picture, BUCKET, Image.Resampling.LANCZOS), np.float32) / 127.5 - 1
    return time.perf_counter() - start


def decoding(args: argparse.Namespace) -> None:
    config, generator = write_config(args.work / "decoding", 1024), np.random.default_rng(0)
    files = [config.parent / f"pictures/{index}.jpg" for index in range(PHOTOS)]
    for file, name in zip(files, list(CAPTIONS) * PHOTOS, strict=False):
        # Grain gives an enlarged photograph the file size of a camera's.
        smooth = np.asarray(Image.open(source_folder() / name).convert("RGB").resize(PHOTO), np.int16)
        grainy = smooth + generator.integers(-7, 8, (*PHOTO[::-1], 1), np.int16)
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, quality=92)
        file.with_suffix(".txt").write_text("a photograph")
    megabytes = sum(file.stat().st_size for file in files) / PHOTOS / 1e6
    print(f"\nDecoding 12-megapixel JPEGs of {megabytes:.1f} MB to {BUCKET[0]}x{BUCKET[1]} on one thread, in ms each")
    one_thread = {"VIPS_CONCURRENCY": "1", "OMP_NUM_THREADS": "1"}
    turns = [
        (float(run([PROBE, "decode", "plan", config], one_thread).printed), time_pillow(files))
        for _ in range(args.turns)
    ]
    for name, seconds in zip(("Gesso", "Pillow"), zip(*turns, strict=True), strict=True):
        print(f"  {name:8}{spread([1000 * value / PHOTOS for value in seconds])}")
    print(f"  Speed against Pillow: {spread([theirs / ours for ours, theirs in turns])}")

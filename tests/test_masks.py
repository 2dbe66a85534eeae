"""Masks as paint programs save them."""

import io
import signal

import numpy as np
import pytest
from PIL import Image, ImageCms
from safetensors.numpy import load_file

HALF = np.broadcast_to(np.arange(64) < 32, (64, 64))


def paint(mode, left, right):
    mask = Image.new(mode, (64, 64), right)
    mask.paste(Image.new(mode, (32, 64), left))
    return mask


def indexed():
    mask = paint("P", 1, 0)
    mask.putpalette([255] * 6)
    return mask


def turned():
    exif = Image.Exif()
    exif[0x112] = 6
    return paint("RGBA", "white", (0, 0, 0, 0)).transpose(Image.Transpose.ROTATE_90), {"exif": exif}


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
TIFF = {"format": "TIFF"}
LEFT_HALVES = {
    "grey": (paint("L", 255, 0), {}),
    "bits": (paint("1", 1, 0), {}),
    "clear": (paint("RGBA", "white", (0, 0, 0, 0)), {}),
    "erased": (paint("RGBA", "white", (255, 255, 255, 0)), {}),
    "grey-clear": (paint("LA", (255, 255), (255, 0)), {}),
    "palette": (indexed(), {"transparency": 0}),
    "keyed": (paint("L", 255, 128), {"transparency": 128}),
    "red": (paint("RGB", "red", "black"), {}),
    "red-and-green": (paint("RGB", "red", "lime"), {}),
    "blue-clear": (paint("RGBA", "blue", (0, 0, 0, 0)), {"format": "WEBP", "lossless": True}),
    "black-clear": (paint("RGBA", (0, 0, 0, 0), "black"), {}),
    "ones": (paint("L", 1, 0), {}),
    "deep": (Image.fromarray(HALF * np.uint16(65535)), {}),
    "deep-bytes": (Image.fromarray(HALF * np.uint16(255)), {}),
    "deep-ones": (Image.fromarray(HALF * np.uint16(1)), {}),
    "floats": (paint("F", 1, 0), TIFF),
    "inks": (paint("CMYK", (0, 0, 0, 0), (0, 0, 0, 255)), TIFF),
    "profile": (paint("RGB", "white", "black"), {"icc_profile": SRGB}),
    "bitmap": (paint("1", 1, 0), {"format": "BMP"}),
    "turned": turned(),
}


@pytest.fixture
def masked(project):
    """With one picture, and the folder `masks`."""
    for file in project.photos.iterdir():
        file.unlink()
    (project.folder / "masks").mkdir()
    project.add_picture("a.png", Image.new("RGB", (64, 64)))
    return project


def cached_masks(project):
    entries = map(load_file, (project.folder / "cache/v1").glob("??/*.safetensors"))
    return [entry["mask"][0, 0] for entry in entries if "mask" in entry]


@pytest.mark.parametrize(("folder", "suffix"), [("masks", ""), ("photos", "-masklabel")])
def test_every_mode_gives_the_weights_of_white_on_black(masked, folder, suffix):
    (masked.photos / "a.png").unlink()
    for index, (name, (mask, options)) in enumerate(LEFT_HALVES.items()):
        masked.add_picture(f"{name}.png", Image.new("RGB", (64, 64), (index, 0, 0)))
        mask.save(masked.folder / folder / f"{name}{suffix}.png", **options)
    [warning] = [
        line
        for line in masked.gesso("cache", settings={"data.0.masks": folder}).stderr.splitlines()
        if "a mask" in line
    ]
    assert f"black-clear{suffix}.png" in warning
    weights = cached_masks(masked)
    assert len(weights) == len(LEFT_HALVES)
    for found in weights:
        left, right = np.split(found, 2, axis=1)
        assert (left.min(), right.max()) == (1, 0)


def test_soft_paint_weighs_by_its_opacity(masked):
    paint("RGBA", (255, 255, 255, 51), (102, 102, 102, 255)).save(masked.folder / "masks/a.png")
    masked.gesso("cache", settings={"data.0.masks": "masks"})
    [weights] = cached_masks(masked)
    assert weights[0, [0, -1]] == pytest.approx([0.2, 0.4], abs=1e-6)


def test_masking_that_touches_no_picture_is_warned_of(masked):
    def warnings(settings):
        return masked.gesso("plan", settings=settings).stderr

    masked.add_picture("b.png", Image.new("RGBA", (64, 64), "red"))
    paint("L", 255, 0).save(masked.photos / "stray-masklabel.png")
    assert "data.0.masks is set, but no mask was found" in warnings({"data.0.masks": "photos"})
    assert "data.0.alpha_mask is set, but no mask was found" in warnings({"data.0.alpha_mask": True})
    for name in "ab":
        Image.new("L", (64, 64), 255).save(masked.folder / f"masks/{name}.png")
    assert "no mask leaves anything out" in warnings({"data.0.masks": "masks"})

    masked.add_picture("b.png", paint("RGBA", "red", (0, 0, 0, 0)))
    assert "mask" not in warnings({"data.0.alpha_mask": True})
    Image.new("RGBA", (64, 64)).save(masked.folder / "masks/b.png")
    assert "black or clear all over" in warnings({"data.0.masks": "masks"})


@pytest.mark.parametrize("fault", ["changed", "cut"])
def test_a_mask_that_changes_during_a_run_stops_it_by_name(masked, fault):
    files = [masked.folder / f"masks/{name}.png" for name in ["a", *range(40)]]
    for index, file in enumerate(files):
        masked.add_picture(file.name, Image.new("RGB", (64, 64), (index, 0, 0)))
        paint("RGBA", "white", (0, 0, 0, 0)).save(file)
    other = io.BytesIO()
    paint("L", 0, 255).save(other, format="PNG")
    process = masked.start(
        {"data.0.masks": "masks", "cache.fill": "on_demand", "output.save_every": 2, "train.steps": 41}
    )
    masked.wait_for_step(process, 1)
    process.send_signal(signal.SIGSTOP)
    for file in files:
        file.write_bytes(other.getvalue() if fault == "changed" else file.read_bytes()[:60])
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 1
    error = (masked.folder / "printed").read_text().split("error: ")[1]
    assert f"{masked.folder}/masks/" in error
    assert "has changed since this run began" in error

"""Pictures as people have them, and the manifest."""

import io
import os
import struct
import zlib
from collections import Counter

import numpy as np
import pillow_heif
import pillow_jxl  # noqa: F401 (it registers the format)
import tifffile
from PIL import Image, ImageCms, ImageOps
from safetensors.numpy import load_file
from support import READS_JPEG_XL, column

pillow_heif.register_heif_opener()


def pixels(project):
    """By file name."""
    dump = load_file(project.probe("batches", {"train.steps": 1}))
    return {
        name.split("/")[1]: (value[0].transpose(1, 2, 0) + 1) * 127.5
        for name, value in dump.items()
        if name.startswith("pictures/") and name.endswith("/pixels")
    }


def excluded(plan):
    return {file["path"].split("/photos/")[1]: file["reason"] for file in plan["excluded"]}


def test_photographs_are_scaled_and_cropped_as_pillow_does(project):
    seen = pixels(project)
    assert {value.shape for value in seen.values()} == {(64, 64, 3), (48, 80, 3), (56, 72, 3)}
    for name in ("astronaut.png", "coffee.png", "chelsea.png", "motorcycle_left.png"):
        picture, (height, width, _) = Image.open(project.photos / name), seen[name].shape
        covering = np.asarray(ImageOps.cover(picture, (width, height), Image.Resampling.LANCZOS))
        top, left = (covering.shape[0] - height) // 2, (covering.shape[1] - width) // 2
        assert np.abs(seen[name] - covering[top : top + height, left : left + width]).mean() < 6, name


def test_files_that_look_the_same_give_the_same_pixels(project):
    colour = Image.open(project.photos / "coffee.png").resize((80, 48))
    grey, few = colour.convert("L"), colour.quantize(16)
    exif = Image.Exif()
    exif[0x112] = 6
    project.add_picture("exact.png", colour)
    project.add_picture("upper [1].PNG", colour)
    project.add_picture("nested/lossless.webp", colour, lossless=True)
    project.add_picture("misnamed.jpg", colour, format="PNG")
    project.add_picture("turned.tiff", colour.transpose(Image.Transpose.ROTATE_90), exif=exif)
    project.add_picture(
        "turned.jpg", colour.transpose(Image.Transpose.ROTATE_90), exif=exif, quality=100, subsampling=0
    )
    project.add_picture("grey.png", grey)
    project.add_picture("deep.png", Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    project.add_picture("palette.png", few)
    project.add_picture("clear.png", Image.new("RGBA", (80, 48), (10, 20, 30, 0)))
    seen = pixels(project)
    expected = dict.fromkeys(["exact.png", "upper [1].PNG", "lossless.webp", "misnamed.jpg", "turned.tiff"], colour)
    expected |= {"grey.png": grey, "deep.png": grey, "palette.png": few, "clear.png": Image.new("L", (80, 48), 255)}
    for name, picture in expected.items():
        assert np.abs(seen[name] - np.asarray(picture.convert("RGB"))).max() < 0.01, name
    assert np.abs(seen["turned.jpg"] - np.asarray(colour)).mean() < 1


def test_every_format_in_every_orientation(project):
    upright = Image.open(project.photos / "coffee.png").resize((80, 48))
    turn = Image.Transpose
    undone = [None, turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM]
    undone += [turn.TRANSPOSE, turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270]
    formats = {
        "JPG": {"quality": 100, "subsampling": 0},
        "png": {},
        "webp": {"lossless": True},
        "tif": {},
        "avif": {"quality": 100, "subsampling": "4:4:4", "speed": 10},
        "heic": {"quality": 100, "chroma": 444},
    }
    for orientation, undo in enumerate(undone, 1):
        exif = Image.Exif()
        exif[0x112] = orientation
        for extension, options in formats.items():
            stored = upright if undo is None else upright.transpose(undo)
            file = project.add_picture(f"{orientation}.{extension}", stored, exif=exif.tobytes(), **options)
            shown = np.asarray(ImageOps.exif_transpose(Image.open(file)), float)
            assert np.abs(shown - np.asarray(upright)).mean() < 2, file
    jpeg_xl = project.add_picture("1.jxl", upright, lossless=True)
    if not READS_JPEG_XL:
        project.refuses(jpeg_xl, "libvips cannot read")
        jpeg_xl.unlink()
    seen = {name: value for name, value in pixels(project).items() if name[0].isdigit()}
    assert len(seen) == 48 + READS_JPEG_XL
    assert {
        name: error for name, value in seen.items() if (error := np.abs(value - np.asarray(upright)).mean()) > 2
    } == {}


def test_colour_profiles_and_inks(project):
    colour = Image.open(project.photos / "coffee.png").resize((80, 48))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    swapped = srgb.tobytes().replace(b"rXYZ", b"#XYZ").replace(b"bXYZ", b"rXYZ").replace(b"#XYZ", b"bXYZ")
    stored = ImageCms.profileToProfile(colour, srgb, ImageCms.ImageCmsProfile(io.BytesIO(swapped)))
    assert np.abs(np.asarray(stored, float) - np.asarray(colour)).mean() > 30
    project.add_picture("profile.png", stored, icc_profile=swapped)
    project.add_picture("profile.jpg", stored, icc_profile=swapped, quality=100, subsampling=0)
    project.add_picture("junk.png", colour, icc_profile=b"no profile" * 20)
    for name in ("inks.jpg", "inks.tiff"):
        project.add_picture(name, Image.new("CMYK", (80, 48), (0, 255, 255, 0)))
    project.add_picture("bits.png", colour.convert("1"))
    seen = pixels(project)
    for name in ("profile.png", "profile.jpg", "junk.png"):
        assert np.abs(seen[name] - np.asarray(colour)).mean() < 1.5, name
    assert np.abs(seen["bits.png"] - np.asarray(colour.convert("1").convert("RGB"))).max() < 0.01
    for name in ("inks.jpg", "inks.tiff"):  # magenta and yellow, on whichever paper
        red, green, blue = seen[name].mean((0, 1))
        assert red > 200 > 70 > max(green, blue)


def test_a_large_jpeg_is_shrunk_as_pillow_shrinks_it(project):
    large = Image.open(project.photos / "coffee.png").resize((2000, 1200), Image.Resampling.BICUBIC)
    file = project.add_picture("large.jpg", large, quality=95, progressive=True)
    expected = Image.open(file).resize((80, 48), Image.Resampling.LANCZOS)
    assert np.abs(pixels(project)["large.jpg"] - np.asarray(expected)).mean() < 3


def test_any_file_name(project):
    names = [
        "b.JPG",
        "c.JPEG",
        "d.Png",
        "v1.2 final.png",
        "猫 é.png",
        "-x [1],y=2.png",
        'a"b\nc.png',
        os.fsdecode(b"\xe9.png"),
    ]
    for index, name in enumerate(names):
        project.add_picture(name, Image.new("RGB", (64, 64)), f"caption {index}".encode())
    captions = {use["caption"] for use in project.uses({"train.epochs": 1})}
    assert captions > {f"caption {index}" for index in range(len(names))}
    assert sum(map(len, column(project.train({"train.epochs": 1, "train.batch_size": 7}), "samples"))) == 14


def test_all_problems_are_reported_together_or_excluded_on_request(project):
    (project.photos / "coffee.txt").unlink()
    (project.photos / "astronaut.txt").write_bytes(b"it\x92s a suit")
    (project.photos / "chelsea.png").write_bytes(b"")
    for name in ("rocket.jpg", "motorcycle_left.png"):
        file = project.photos / name
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    (project.own_model() / "vae/diffusion_pytorch_model.safetensors").unlink()  # no model is needed to find them
    project.refuses(
        "5 problems",
        "coffee.png: it has no caption",
        "astronaut.txt is not UTF-8 text at byte 2",
        "chelsea.png: the file is empty",
        "rocket.jpg: it is damaged",
        "motorcycle_left.png: it is damaged",
        'data.0.damaged = "exclude"',
    )
    plan = project.plan({"data.0.damaged": "exclude", "data.0.captions.missing": "exclude"})
    assert plan["samples"] == 1
    assert set(excluded(plan)) == {"coffee.png", "astronaut.png", "chelsea.png", "rocket.jpg", "motorcycle_left.png"}


def png_header(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(1000))) + chunk(b"IEND", b"")


def test_every_other_file_is_excluded_with_a_reason(project):
    for name in ("notes.md", "orphan.txt", "Thumbs.db", "._coffee.png", "coffee.png:Zone.Identifier", "raw.NEF"):
        (project.photos / name).write_text("x")
    for name, size in {"speck.png": (5, 90), "pixel.png": (1, 1), "strip.png": (4000, 3)}.items():
        project.add_picture(name, Image.new("RGB", size))
    (project.photos / "bomb.png").write_bytes(png_header(60000, 60000))
    (project.photos / "loop").symlink_to(".")
    os.mkfifo(project.photos / "pipe.png")
    plan = project.plan({"data.0.upscale": False})
    reasons = {"notes.md": "not a", "orphan.txt": "no image", "speck.png": "too small", "pixel.png": "too small"}
    reasons |= {"strip.png": "too narrow", "strip.txt": "no image", "bomb.png": "too large", "raw.NEF": "raw"}
    reasons |= {"loop/": "a link", "pipe.png": "not a plain file"}
    assert plan["samples"] == 6
    assert set(excluded(plan)) == set(reasons)
    assert all(words in excluded(plan)[name] for name, words in reasons.items())
    assert len(project.train({"train.epochs": 1})) == 8


def test_numbered_folders_and_several_datasets(project):
    for name in ("3_red fox/deep/a.png", "0_off/b.png", "2024_trip/c.png"):
        project.add_picture(name, Image.new("RGB", (64, 64)), None)
    project.add_picture("../large/d.png", Image.new("RGB", (64, 64)))
    settings = {"train.epochs": 1, "data.0.captions.missing": "folder"}
    settings |= {"data.1": {"path": "large", "repeats": 2, "resolution": 128}}
    uses = Counter((use["name"], use["caption"]) for use in project.uses(settings) if len(use["name"]) == 5)
    assert uses == {("a.png", "deep"): 3, ("c.png", "2024_trip"): 1, ("d.png", "a picture"): 2}
    plan = project.plan(settings)
    assert (plan["samples"], plan["numbered_folders"]) == (12, {"3_red fox": 3, "0_off": 0})
    assert (128, 128) in {(bucket["width"], bucket["height"]) for bucket in plan["buckets"]}


def test_a_thin_bucket_is_trained_every_epoch_and_the_plan_counts_right(project):
    project.with_one_picture()
    for index in range(105):
        project.add_picture(f"{index}.png", Image.new("RGB", (16, 16), (index, 0, 0)))
    settings = {"train.epochs": 3, "train.batch_size": 4, "data.0.resolution": 32}
    metrics = project.train(settings)
    assert len(metrics) == project.plan(settings)["updates"] == 81
    assert list(Counter(path for line in metrics for path in line["samples"]).values()) == [3] * 106


def grey_profile():
    """With a gamma of 2.2."""
    white = struct.pack(">3i", 63190, 65536, 54061)
    header = struct.pack(">I4xI4s4s4s12x4s28x", 192, 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"acsp") + white
    tags = struct.pack(">I4sII4sII", 2, b"wtpt", 156, 20, b"kTRC", 176, 16)
    return header.ljust(128, b"\0") + tags + b"XYZ \0\0\0\0" + white + struct.pack(">4s4xIH2x", b"curv", 1, 563)


def test_a_profile_that_does_not_suit_the_pixels_is_passed_over(project):
    colour = Image.open(project.photos / "coffee.png").resize((80, 48))
    project.with_one_picture()
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    unsuited = {
        "RGB.jpg": grey_profile(),
        "RGB.webp": grey_profile(),
        "RGBA.tiff": grey_profile(),
        "CMYK.jpg": srgb,
        "CMYK.tiff": grey_profile(),
        "L.jpg": srgb,
        "RGB.tiff": srgb[:200],
    }
    for name, profile in unsuited.items():
        picture = colour.convert(name.split(".")[0])
        project.add_picture(f"with-{name}", picture, icc_profile=profile)
        project.add_picture(f"without-{name}", picture, icc_profile=None)
    seen = pixels(project)
    for name in unsuited:
        assert np.array_equal(seen[f"with-{name}"], seen[f"without-{name}"]), name


def test_what_cannot_be_encoded_is_found_by_the_plan(project):
    tifffile.imwrite(
        project.photos / "odd.tif", np.zeros((64, 64, 3), np.uint8), photometric="minisblack", planarconfig="contig"
    )
    project.add_picture("inks.jp2", Image.new("CMYK", (64, 64)))
    project.add_picture("pixel.jpg", Image.new("RGB", (1, 1)))
    (project.photos / "broken.ppm").write_bytes(b"P6 x 7 255\n" + bytes(999))
    problems = ["odd.tif: it has channels other than colour", "inks.jp2: it is JPEG 2000", "broken.ppm: it is damaged"]
    project.refuses("3 problems", *problems, words=("plan",))


def test_the_formats_that_other_trainers_read(project):
    colour = Image.open(project.photos / "coffee.png").resize((80, 48))
    project.with_one_picture()
    forms = {f"{mode}.bmp": {} for mode in ("RGB", "RGBA", "L", "P", "1")}
    forms |= {"RGB.tga": {}, "RGBA.tga": {"rle": True}, "L.tga": {"orientation": 1}, "P.tga": {}}
    forms |= {"RGB.ppm": {}, "L.pgm": {}, "RGB.jp2": {}}
    files = [project.add_picture(name, colour.convert(name.split(".")[0]), **more) for name, more in forms.items()]
    flipped = bytearray(files[0].read_bytes())
    flipped[22:26] = struct.pack("<i", -48)  # the top row comes first
    files.append(project.photos / "RGB.BMP")
    files[-1].write_bytes(flipped)
    files.append(project.photos / "L.pnm")
    files[-1].write_bytes(b"P5\n# by hand\n80 48 15\n" + bytes(range(16)) * 240)
    seen = pixels(project)
    for file in files:
        assert np.abs(seen[file.name] - np.asarray(Image.open(file).convert("RGB"))).max() < 0.01, file.name

    for file in files:
        file.write_bytes(file.read_bytes()[:-40])
    flipped[18:26] = struct.pack("<2i", 9000, 9000)
    (project.photos / "bomb.bmp").write_bytes(flipped)
    project.refuses(f"{len(files) + 1} problems", "bomb.bmp", *(f"{file.name}: it is damaged" for file in files))

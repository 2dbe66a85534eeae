"""Pictures, captions and their cache."""

import itertools
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors.numpy import load_file, save_file
from support import Project, column
from transformers import CLIPTokenizer


def add(project, name, picture, caption=b"a picture", **options):
    file = project.photos / name
    file.parent.mkdir(exist_ok=True)
    picture.save(file, **options)
    file.with_suffix(".txt").write_bytes(caption)


def probed(project, field):
    """By file name."""
    dump = load_file(project.probe("batches", {"train.steps": 1}))
    return {
        name.split("/")[1]: value
        for name, value in dump.items()
        if name.startswith("pictures/") and name.endswith(f"/{field}")
    }


def pixels(project):
    return {name: (value[0].transpose(1, 2, 0) + 1) * 127.5 for name, value in probed(project, "pixels").items()}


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
    add(project, "exact.png", colour)
    add(project, "upper [1].PNG", colour)
    add(project, "nested/lossless.webp", colour, lossless=True)
    add(project, "misnamed.jpg", colour, format="PNG")
    add(project, "turned.tiff", colour.transpose(Image.Transpose.ROTATE_90), exif=exif)
    add(project, "turned.jpg", colour.transpose(Image.Transpose.ROTATE_90), exif=exif, quality=100, subsampling=0)
    add(project, "grey.png", grey)
    add(project, "deep.png", Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    add(project, "palette.png", few)
    add(project, "clear.png", Image.new("RGBA", (80, 48), (10, 20, 30, 0)))
    seen = pixels(project)
    expected = dict.fromkeys(["exact.png", "upper [1].PNG", "lossless.webp", "misnamed.jpg", "turned.tiff"], colour)
    expected |= {"grey.png": grey, "deep.png": grey, "palette.png": few, "clear.png": Image.new("L", (80, 48), 255)}
    for name, picture in expected.items():
        assert np.abs(seen[name] - np.asarray(picture.convert("RGB"))).max() < 0.01, name
    assert np.abs(seen["turned.jpg"] - np.asarray(colour)).mean() < 1


def test_captions_as_people_save_them(project):
    text = " a red\r\n\r\ncircle \r\n"
    forms = {"plain": b"a red circle", "mac": text.replace("\n", "").encode()}
    forms |= {encoding: text.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")}
    for name, caption in forms.items():
        add(project, f"{name}.png", Image.new("RGB", (64, 64)), caption)
    ids = probed(project, "text_encoder")
    assert {tuple(ids[f"{name}.png"]) for name in forms} == {tuple(ids["plain.png"])}


def test_all_problems_are_reported_together(project):
    (project.photos / "coffee.txt").unlink()
    (project.photos / "rocket.txt").write_bytes(b"it\x92s a rocket")
    (project.photos / "chelsea.png").write_bytes(b"")
    project.refuses(
        "3 problems",
        "coffee.png: it has no caption",
        "rocket.txt is not UTF-8 text at byte 2",
        "chelsea.png: the file is empty",
    )


def test_cut_pictures_are_refused_and_never_padded(project):
    for name in ("rocket.jpg", "coffee.png"):
        file = project.photos / name
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    project.refuses("2 problems", "rocket.jpg: it is damaged", "coffee.png: it is damaged")


def test_every_other_file_is_excluded_with_a_reason(project):
    for name in ("notes.md", "orphan.txt", "Thumbs.db", "._coffee.png"):
        (project.photos / name).write_text("x")
    add(project, "speck.png", Image.new("RGB", (5, 90)))
    plan = project.plan({"data.0.upscale": False})
    assert plan["samples"] == 6
    assert {file["path"].rsplit("/", 1)[1] for file in plan["excluded"] if file["reason"]} == {
        "notes.md",
        "orphan.txt",
        "speck.png",
    }
    assert project.plan()["samples"] == 7


def test_cut_captions_are_reported(project):
    assert "text_encoder_2 reads 8 tokens, which cuts 6 captions" in project.gesso("cache").stderr
    assert (
        "text_encoder_2" not in project.gesso("cache", settings={"model.max_tokens": 100}).stderr.split("Encoding")[0]
    )


def test_the_cache_follows_content(project):
    def made(settings=None):
        return int(
            project.gesso("cache", settings={"model.max_tokens": 64} | (settings or {}))
            .stdout.split("(")[-1]
            .split()[0]
        )

    model = project.own_model()
    assert made() == 18
    for suffix in (".png", ".txt"):
        shutil.move(project.photos / f"coffee{suffix}", project.photos / f"renamed{suffix}")
    assert made() == 0
    (project.photos / "rocket.txt").write_text("a red circle")
    assert made() == 2
    ImageOps.mirror(Image.open(project.photos / "chelsea.png")).save(project.photos / "chelsea.png")
    assert made() == 1
    assert made({"data.0.resolution": 32}) == 6

    file = model / "vae/diffusion_pytorch_model.safetensors"
    weights = {name: tensor.copy() for name, tensor in load_file(file).items()}
    weights["encoder.conv_out.bias"][0] += 1
    save_file(weights, file)
    assert made() == 6


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_damaged_entries_are_made_again(project, damage):
    expected = column(project.train({"output.dir": "first"}), "loss")
    for entry in project.folder.glob("cache/**/*.safetensors"):
        entry.write_bytes(damage(entry.read_bytes()))
    assert column(project.train(), "loss") == expected


@pytest.mark.parametrize("trained", [False, True])
def test_tags_are_shuffled_behind_the_kept_ones(standin, tmp_path, trained):
    project, tags = Project(tmp_path, standin("sdxl-base")).with_one_picture(), ["cat", "flag", "cup", "fox", "rocket"]
    (project.photos / "coffee.txt").write_text(" , ".join(tags))
    settings = {
        "data.0.captions.shuffle": True,
        "data.0.captions.keep": 2,
        "cache.variants": 3,
        "train.steps": 60,
        "adapter.text_encoders": trained,
    }
    dump = load_file(project.probe("batches", settings))
    seen = {
        value.tobytes()
        for name, value in dump.items()
        if name.startswith("updates") and name.endswith(("text_encoder.ids", "text_encoder.hidden"))
    }
    if not trained:
        assert 1 < len(seen) <= 3
        return
    tokenizer = CLIPTokenizer.from_pretrained(project.model / "tokenizer")
    orders = [", ".join([*tags[:2], *rest]) for rest in itertools.permutations(tags[2:])]
    assert seen == {np.array(ids).tobytes() for ids in tokenizer(orders, padding="max_length").input_ids}

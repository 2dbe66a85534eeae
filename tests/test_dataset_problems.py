"""`gesso dataset`, and the same problems in the server's view."""

import json
import shutil
from pathlib import Path

from PIL import Image, ImageDraw, ImageEnhance
from transformers import CLIPTokenizer

from tools.photographs import source_folder


def problems(report, *kinds):
    """Each image's of these kinds, with the name of any original."""
    return {
        Path(image["path"]).name: (problem["kind"], Path(problem.get("original", "")).name)
        for image in report["with_problems"]
        for problem in image["problems"]
        if problem["kind"] in kinds
    }


def test_each_problem_is_listed_once_for_a_file(project, server):
    photos = project.photos
    (photos / "rocket.txt").unlink()
    (photos / "chelsea.txt").write_text(" \n")
    (photos / "astronaut.txt").write_text("an astronaut, " * 400)
    for suffix in (".png", ".txt"):
        shutil.copy(photos / f"coffee{suffix}", photos / f"coffee (1){suffix}")
    project.add_picture("small.jpg", Image.open(photos / "astronaut.png").resize((96, 96)))
    project.add_picture("exact.png", Image.new("RGB", (128, 128), "teal"))
    (photos / "damaged.png").write_bytes(b"\x89PNG")
    settings = {"data.0.resolution": [64, 128], "model.max_tokens": 256}

    report = json.loads(project.gesso("dataset", "--json", settings=settings).stdout)
    assert report["images"] == 9
    assert report["counts"] == {"no_caption": 2, "cut_caption": 1, "too_small": 1, "duplicate": 1, "near_duplicate": 1}
    lines = project.gesso("dataset", settings=settings).stdout.splitlines()
    assert lines[:4] == ["No caption (2)", "  photos/chelsea.png: its caption is empty", "  photos/rocket.jpg", ""]
    assert lines[5] == "  photos/astronaut.png: text_encoder reads 77 tokens, text_encoder_2 reads 256 tokens"
    assert lines[7:17] == [
        *("Too small (1)", "  photos/small.jpg: 96x96 is enlarged to 128x128", ""),
        *("Duplicate (1)", "  photos/coffee (1).png: of photos/coffee.png", ""),
        *("Near-duplicate (1)", "  photos/small.jpg: of photos/astronaut.png", ""),
        "Excluded or damaged (1)",
    ]
    assert lines[-1] == "9 images, 5 with a problem."

    data = [{"path": "photos", "resolution": 32}, {"path": "photos", "resolution": [64, 128]}]
    model = {"path": "model", "max_tokens": 256}
    pictures = server.request("/api/dataset", {"model": model, "data": data})[1]["pictures"]
    assert len(pictures) == 9
    listed = [{"path": one["path"], "problems": one["problems"]} for one in pictures if one["problems"]]
    assert listed == report["with_problems"]


def test_a_caption_is_cut_where_the_tokenizer_cuts_it_with_its_trigger(project):
    tokenizer = CLIPTokenizer.from_pretrained(project.model / "tokenizer")
    expected = set()
    for words in range(66, 78):
        image = project.add_picture(f"{words}.png", Image.new("RGB", (64, 64)), b"a " * words)
        if len(tokenizer("cat, " + "a " * words).input_ids) > 77:
            expected.add(image.name)
    settings = {"data.0.trigger": "cat", "model.max_tokens": 512}
    cut = problems(json.loads(project.gesso("dataset", "--json", settings=settings).stdout), "cut_caption")
    assert cut.keys() == expected
    assert 0 < len(cut) < 12


def changed_copies(photo):
    marked = photo.copy()
    ImageDraw.Draw(marked).text((photo.width * 0.7, photo.height * 0.9), "(c) someone", font_size=12)
    margin = (photo.width // 50, photo.height // 50)
    framed = Image.new("RGB", (photo.width, photo.height + 80), "white")
    framed.paste(photo, (0, 40))
    return {
        "third.png": photo.resize((photo.width // 3, photo.height // 3)),
        "coarse.jpg": photo,
        "bright.png": ImageEnhance.Brightness(photo).enhance(1.12),
        "marked.png": marked,
        "cropped.png": photo.crop((*margin, photo.width - margin[0], photo.height - margin[1])),
        "framed.png": framed,
    }


def on_white(photo, outline):
    """A small product in the middle of a plain ground."""
    mask = Image.new("L", (64, 64))
    getattr(ImageDraw.Draw(mask), outline)((0, 0, 63, 63), fill=255)
    ground = Image.new("RGB", (256, 256), "white")
    ground.paste(photo.resize(mask.size), (96, 96), mask)
    return ground


def test_changed_copies_are_found_and_other_images_on_a_plain_ground_are_not(project):
    shutil.rmtree(project.photos)
    groups = {}

    def add(group, name, image):
        groups.setdefault(group, set()).add(project.add_picture(f"{group}-{name}", image, quality=30).name)

    for name in ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "camera.png", "coins.png", "ihc.png"):
        photo = Image.open(source_folder() / name).convert("RGB")
        photo.thumbnail((256, 256))
        for change, image in ({"own.png": photo} | changed_copies(photo)).items():
            add(name, change, image)
        add(f"round-{name}", "own.png", on_white(photo.rotate(90), "ellipse"))
        add(f"round-{name}", "half.webp", on_white(photo.rotate(90), "ellipse").resize((128, 128)))
        add(f"square-{name}", "own.png", on_white(photo.rotate(180), "rectangle"))
    for colour in ("red", "blue", "black", "white"):
        add(colour, "disc.png", on_white(Image.new("RGB", (8, 8), colour), "ellipse"))
    for letter in "ABCEFHKMOSTX":
        sheet = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(sheet).text((100, 80), letter, fill="black", font_size=90)
        add(letter, "letter.png", sheet)

    found = problems(json.loads(project.gesso("dataset", "--json").stdout), "duplicate", "near_duplicate")
    for names in groups.values():
        [original] = names - found.keys()
        assert {found[name] for name in names - {original}} <= {("near_duplicate", original)}

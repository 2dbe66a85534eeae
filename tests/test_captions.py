"""Captions as people save them, in files and in tables."""

import csv
import io
import itertools
import json
import unicodedata
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from support import Project
from transformers import CLIPTokenizer

BLACK = Image.new("RGB", (64, 64))
ROWS = {"a.png": 'a "red" café, 1,5 m; tall', "sub/b c.png": "two\nlines", "42.png": "007"}


def captions(project, settings=None):
    return {use["name"]: use["caption"] for use in project.uses({"train.epochs": 1} | (settings or {}))}


@pytest.fixture
def bare(project):
    """Pictures without caption files."""
    for file in project.photos.iterdir():
        file.unlink()
    for name in ROWS:
        project.add_picture(name, BLACK, None)
    return project


def test_encodings_and_line_ends(project):
    text = " a red\r\n\r\ncafé’s \r\n"
    forms = {"mac": text.replace("\n", "").encode(), "unix": text.replace("\r", "").encode()}
    forms |= {name: text.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")}
    for name, caption in forms.items():
        project.add_picture(f"{name}.png", BLACK, caption)
    project.refuses("1 problem", "cp1252.txt is not UTF-8 text at byte 13", "captions.encoding")
    seen = captions(project, {"data.0.captions.encoding": "cp1252"})
    assert {seen[f"{name}.png"] for name in forms} == {"a red café’s"}
    project.refuses("iconv -l", settings={"data.0.captions.encoding": "windows"})


def test_both_extensions_are_found_and_missing_is_not_empty(bare):
    bare.add_picture(unicodedata.normalize("NFD", "Café.png"), BLACK, None)
    for name, text in {"a.caption": "first", "42.TXT": "", "café.txt": "composed"}.items():
        (bare.photos / name).write_text(text)
    bare.refuses("1 problem", "b c.png: it has no caption", "captions.missing")
    settings = {"data.0.captions.missing": "empty"}
    assert sorted(captions(bare, settings).values()) == ["", "", "composed", "first"]
    plan = bare.plan(settings)
    assert (plan["missing_captions"], plan["empty_captions"]) == (1, 1)


def test_a_trigger_starts_every_caption_once(bare):
    assert set(captions(bare, {"data.0.trigger": "ohwx"}).values()) == {"ohwx"}
    for name, text in {"a.txt": "ohwx cat", "42.txt": "ohwxes", "sub/b c.txt": ""}.items():
        (bare.photos / name).write_text(text)
    assert captions(bare, {"data.0.trigger": "ohwx"}) == {
        "a.png": "ohwx cat",
        "42.png": "ohwx, ohwxes",
        "b c.png": "ohwx",
    }


def spreadsheet(separator, header=("file_name", "text"), top="", name=str):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [header, *((name(file), caption) for file, caption in ROWS.items()), ("", "")]
    )
    return top + text.getvalue()


JSONL = "".join(json.dumps({"file_name": name, "text": caption}) + "\r\n" for name, caption in ROWS.items())


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("metadata.csv", spreadsheet(",").encode("utf-8-sig")),
        ("Captions.CSV", spreadsheet(";", ("File Name", " Caption"), "sep=;\r\nMy pictures;\r\n").encode()),
        (
            "metadata.tsv",
            spreadsheet("\t", name=lambda file: "C:\\photos\\" + file.replace("/", "\\")).encode("utf-16"),
        ),
        ("metadata.jsonl", JSONL.replace("b c.png", "b\u00a0c.png ").encode("utf-8-sig")),
    ],
    ids=["excel", "european", "unicode-text", "jsonl"],
)
def test_tables(bare, name, contents):
    (bare.photos / name).write_bytes(contents)
    assert captions(bare) == {name.split("/")[-1]: text.replace("\n", " ") for name, text in ROWS.items()}


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("metadata.csv", "file_name,text\na.png,red, tall\n", "metadata.csv:2: it has 3 fields"),
        ("metadata.csv", 'file_name,text\n42.png,x\na.png,"red\n', "metadata.csv:3: a quote is never closed"),
        ("metadata.csv", "a.png,red\n", "no header"),
        ("metadata.csv", "file_name,text,tags\n", "captions.column"),
        ("metadata.jsonl", JSONL + "{'file_name': 1}", "metadata.jsonl:4: it is not one JSON object"),
    ],
    ids=["commas", "quote", "header", "columns", "json"],
)
def test_a_bad_table_is_refused_with_its_line(bare, name, text, words):
    (bare.photos / name).write_text(text)
    bare.refuses("1 problem", words)


def test_pythons_nan_is_an_empty_cell(bare):
    text = 'a "NaN" to Infinity \\'
    rows = [{"file_name": name, "text": float("nan") if name == "42.png" else text, "x": -1e999} for name in ROWS]
    (bare.photos / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (bare.photos / "42.txt").write_text("from the file")
    assert captions(bare) == {name.split("/")[-1]: text for name in ROWS} | {"42.png": "from the file"}


def test_a_file_and_a_row_that_differ_need_a_choice(bare):
    (bare.photos / "metadata.jsonl").write_text(JSONL)
    (bare.photos / "42.txt").write_text("edited")
    bare.refuses("42.txt", "metadata.jsonl:3", "captions.table")
    assert captions(bare, {"data.0.captions.table": "photos/metadata.jsonl"})["42.png"] == "007"


def test_alternatives_and_dropout_have_their_shares_and_are_all_cached(project):
    project.with_one_picture()
    (project.photos / "coffee.txt").write_text("cup, red, hot\r\nmug, blue, cold\r\n")
    rules = {"lines": "alternatives", "dropout": 0.2, "tag_dropout": 0.25, "keep": 1}
    settings = {"data.0.captions": rules, "cache.variants": 1000, "train.steps": 4000}
    drawn = [use["caption"] for use in project.uses(settings)]
    tags = Counter(tag for caption in drawn for tag in caption.split(", "))
    expected = {"": 0.2, "cup": 0.4, "mug": 0.4} | dict.fromkeys(["red", "hot", "blue", "cold"], 0.3)
    assert {tag: count / 4000 for tag, count in tags.items()} == pytest.approx(expected, abs=0.03)
    assert project.plan(settings)["alternative_captions"] == 1
    result = project.gesso("train", settings=settings | {"cache.variants": 4, "train.steps": 40})
    assert "missing or damaged" not in result.stderr


def test_captions_that_an_encoder_cuts_are_listed_and_the_others_read_to_their_end(project):
    project.with_one_picture()
    for name, text in {"one": "a " * 50 + "red", "two": "a " * 50 + "blue", "long": "a " * 600}.items():
        project.add_picture(f"{name}.png", BLACK, text.encode())
    settings = {"model.max_tokens": 256}
    line = next(
        line for line in project.gesso("cache", settings=settings).stderr.splitlines() if "text_encoder_2 reads" in line
    )
    assert line.endswith(f"256 tokens, which cuts 1 caption: {project.photos / 'long.png'}.")
    dump = load_file(project.probe("batches", settings))
    assert not np.array_equal(
        dump["pictures/one.png/text_encoder_2.hidden"], dump["pictures/two.png/text_encoder_2.hidden"]
    )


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


def test_the_first_line_alone_a_fallback_and_no_subfolders(bare):
    (bare.photos / "a.txt").write_text("first\nsecond")
    settings = {"data.0.captions": {"lines": "first", "fallback": "a fox"}, "data.0.subfolders": False}
    assert captions(bare, settings) == {"a.png": "first", "42.png": "a fox"}
    assert "1 with several lines, of which only the first" in bare.gesso("plan", settings=settings).stdout


def test_markers_become_the_trigger_in_files_and_tables(bare):
    (bare.photos / "a.txt").write_text("a photo of [trigger] on a hill")
    (bare.photos / "metadata.csv").write_text('file_name,text\n42.png,"[name], [red], [trigger], hat"\n')
    (bare.photos / "sub/b c.txt").write_text("a photo of qlv on a hill")
    filled = {"a.png": "a photo of qlv on a hill", "42.png": "qlv, [red], qlv, hat"}
    settings = {"data.0.trigger": "qlv"}
    assert captions(bare, settings) == filled | {"b c.png": "qlv, a photo of qlv on a hill"}
    settings["data.0.captions.trigger_anywhere"] = True
    assert captions(bare, settings) == filled | {"b c.png": "a photo of qlv on a hill"}
    assert captions(bare) == {"a.png": "a photo of on a hill", "42.png": "[red], hat", "b c.png": filled["a.png"]}
    assert "data.0.trigger is not set" in bare.gesso("plan").stderr


def test_a_trigger_inside_a_caption_is_never_dropped(project):
    project.with_one_picture()
    (project.photos / "coffee.txt").write_text("red, cup of [trigger], hot")
    rules = {"tag_dropout": 1.0, "shuffle": True}
    assert captions(project, {"data.0.trigger": "qlv", "data.0.captions": rules}) == {"coffee.png": "cup of qlv"}


@pytest.mark.parametrize(
    ("settings", "read", "unread"),
    [
        ({"data.0.trigger": "qlv"}, [], ["a.json", "metadata.json", "train.jsonl", "42.tags", "list.lst"]),
        ({"data.0.captions": {"extension": ".txt", "missing": "folder"}}, ["42.txt"], ["a.caption", "a.png.txt"]),
        ({"data.0.captions.missing": "empty", "data.0.subfolders": False}, [], ["captions/a.txt", "metadata.csv"]),
    ],
)
def test_captions_that_are_not_read_are_named(bare, settings, read, unread):
    for name in read + unread:
        (bare.photos / name).parent.mkdir(exist_ok=True)
        (bare.photos / name).write_text("file_name,text\nother.png,a cat")
    (bare.photos / "a.npz").write_bytes(b"PK\3\4\x14\0\0\0\0")
    (bare.photos / "notes.md").write_text("from the trip")
    [warning] = [line for line in bare.gesso("plan", settings=settings).stderr.splitlines() if "look like" in line]
    assert set(warning.split("captions: ")[1].split(". For")[0].split(", ")) == set(unread)


def test_kohyas_markup_is_pointed_out(project):
    (project.photos / "coffee.txt").write_text("cup ||| red")
    (project.photos / "rocket.txt").write_text("a {red|blue} rocket")
    (project.photos / "chelsea.txt").write_text("a cat | {asleep}")
    warnings = project.gesso("plan").stderr
    assert [name in warnings for name in ("coffee", "rocket", "chelsea")] == [True, True, False]

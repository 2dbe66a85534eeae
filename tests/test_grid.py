"""`gesso grid`."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import Project, column, files_in
from tasks import add_partners

from tools.programs import read_metrics

PROMPTS = [{"prompt": "[trigger] circle", "seed": 3}, {"prompt": "a blue triangle", "size": "48x32"}]
QUICK = {"sample.steps": 2, "model.max_tokens": 16, "optimizer.lr": 0.03, "output.save_every": 1}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("grid"))
    settings = {"train.steps": 3, "data.0.holdout": 1, "data.0.trigger": "red", "sample.prompts": PROMPTS}
    project.gesso("train", settings=QUICK | settings, env={"XDG_CACHE_HOME": project.folder / "xdg"})
    return project


def grid(project, *words):
    """Its pixels, and what it says of them."""
    assert project.gesso("grid", "run", "--out", "grid.png", *words).stdout == "grid.png\n"
    with Image.open(project.folder / "grid.png") as sheet:
        return np.asarray(sheet), json.loads(sheet.info["gesso"])["grid"]


def cell(pixels, described, row, column):
    [place] = [one for one in described["cells"] if (one["row"], one["column"]) == (row, column)]
    return pixels[place["y"] : place["y"] + place["height"], place["x"] : place["x"] + place["width"]]


def sample(project, prompt, *words):
    project.gesso("sample", "--config", "run/config.toml", "--prompt", prompt, "--out", "one.png", *words)
    return np.asarray(Image.open(project.folder / "one.png"))


def test_each_export_by_strength_and_prompt(trained):
    before = files_in(trained.run)
    pixels, described = grid(trained, "--strengths", "0.6,1")
    assert files_in(trained.run) == before
    columns, rows = described["columns"], described["rows"]
    assert column(columns, "label") == ["No adapter", "Step 1", "Step 2", "Step 3"]
    assert column(columns[1:], "export") == [f"exports/cat-00000{step}.safetensors" for step in (1, 2, 3)]
    assert [(row["prompt"], row["seed"], row["strength"]) for row in rows] == [
        (prompt, seed, strength)
        for prompt, seed in (("red circle", 3), ("a blue triangle", 0))
        for strength in (0.6, 1)
    ]
    assert str(trained.folder).encode() not in (trained.folder / "grid.png").read_bytes()

    losses = column(read_metrics(trained.run), "holdout_loss")
    assert column(columns[1:], "validation_loss") == losses
    lowest = [False] + [loss == min(losses) for loss in losses]
    assert [one.get("lowest", False) for one in columns] == lowest
    above = [pixels[: one["y"], one["x"] : one["x"] + one["width"]] for one in described["cells"][:4]]
    assert [bool((head[..., 0] != head[..., 1]).any()) for head in above] == lowest  # all else there is grey

    base = sample(trained, "red circle", "--seed", 3)
    assert np.array_equal(cell(pixels, described, 0, 0), base)
    assert np.array_equal(cell(pixels, described, 1, 0), base)
    weaker = sample(
        trained, "a blue triangle", "--size", "48x32", "--adapter", "run/exports/cat-000002.safetensors:0.6"
    )
    assert np.array_equal(cell(pixels, described, 2, 2), weaker)
    last = sample(trained, "red circle", "--seed", 3, "--adapter", "run/exports/cat-000003.safetensors")
    assert np.array_equal(cell(pixels, described, 1, 3), last)
    assert len({cell(pixels, described, row, step).tobytes() for row in range(4) for step in (1, 2, 3)}) == 12


def test_labels_are_text(trained):
    prompts = ["x", "<b></b>x", "&amp;", "&", '<span foo="\x01\n-猫', "-a=b, c", "w" * 5000]
    pixels, described = grid(trained, *(f"--prompt={prompt}" for prompt in prompts), "--set", "sample.steps=1")
    assert column(described["rows"], "prompt") == prompts
    tops = [one["y"] for one in described["cells"] if one["column"] == 0]
    ends = [np.flatnonzero((pixels[top - 16 : top] < 128).any(axis=(0, 2)))[-1] for top in tops]
    assert ends[1] > ends[0] + 20  # as markup, each would look like its neighbour
    assert ends[2] > ends[3] + 20
    assert tops[-1] - tops[-2] < 600


def test_a_machine_without_fonts_is_told_so(trained, tmp_path, monkeypatch):
    (tmp_path / "fonts.conf").write_text("<fontconfig/>")
    monkeypatch.setenv("FONTCONFIG_FILE", str(tmp_path / "fonts.conf"))
    trained.refuses("no font", "apt install", words=("grid", "run", "--out", tmp_path / "grid.png"))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["photos"], ["photos", "ledger.jsonl"]),
        (["run", "--strengths", "1,inf"], ["--strengths", "finite"]),
        (["run", "--set", "sample.prompts=[]"], ["--prompt"]),
        (["run", "--strengths", ",".join(["1"] * 126)], ["1008 images", "1000", "fewer strengths"]),
        (["run", "--set", "sample.size=8192x8192"], ["130 million", "sample.size"]),
        (["run", "--out", "gesso.toml/grid.png"], ["gesso.toml"]),
    ],
)
def test_what_cannot_be_drawn_is_refused_before_any_drawing(trained, words, expected):
    out = [] if "--out" in words else ["--out", "refused.png"]
    result = trained.gesso("grid", *words, *out, status=2)
    assert all(word in result.stderr for word in expected), result.stderr
    assert "Sampling" not in result.stderr
    assert not (trained.folder / "refused.png").exists()


def test_a_moved_run_shows_the_exports_that_are_left(trained, project):
    shutil.copytree(trained.run, project.run)
    (project.run / "exports/cat-000002.safetensors").unlink()
    assert column(grid(project, "--prompt", "a")[1]["columns"], "step") == [0, 1, 3]
    (project.run / "exports/cat-000003.safetensors").write_bytes(b"cut")
    project.refuses("cat-000003.safetensors", words=("grid", "run", "--out", "grid.png"))
    shutil.rmtree(project.run / "exports")
    project.refuses("no export", "gesso export", words=("grid", "run", "--out", "grid.png"))


WORD = {"embeddings.0.token": "<a>", "data.0.trigger": "<a>", "embeddings.0.lr": 0.3}
INPUTS = {"data.0.inputs": ["other"], "sample.prompts": [{"prompt": "a", "images": ["other/coffee.png"]}]}
IMAGE, EXPORT = ["--image", "other/coffee.png"], "run/exports/cat-000002"
WITH_WORD = ["--embedding", f"{EXPORT}.embedding.safetensors"]
# The release, the run's settings, and what `gesso sample` takes for the grid's last cell.
KINDS = {
    "encoders": (
        "sdxl-base",
        WORD | {"adapter.name": "dora", "adapter.text_encoders": True},
        [*WITH_WORD, "--adapter", f"{EXPORT}.safetensors:0.5"],
    ),
    "word": ("sd1.5", WORD | {"adapter.name": "frozen"}, WITH_WORD),
    "controlnet": (
        "sd1.5",
        INPUTS | {"adapter.name": "controlnet"},
        [*IMAGE, "--controlnet", EXPORT, "--strength", 0.5],
    ),
    "grown model": (
        "sd1.5",
        INPUTS | {"adapter.name": "none", "adapter.text_encoders": True, "train.ema.decay": 0.9, "optimizer.lr": 1e-3},
        [*IMAGE, "--set", "model.path=exports/cat-000002-ema"],
    ),
    "references": (None, INPUTS, [*IMAGE, "--adapter", f"{EXPORT}.safetensors:0.5"]),
}


@pytest.mark.covering(kind=["encoders", "controlnet", "grown model"])
@pytest.mark.parametrize("kind", KINDS)
def test_whatever_a_run_trains_is_drawn_and_exported_again(standin, tmp_path, kind):
    release, settings, words = KINDS[kind]
    project = (Project(tmp_path, standin(release)) if release else Project(tmp_path)).with_one_picture()
    add_partners(project, "other")
    project.train(QUICK | {"train.steps": 2, "sample.size": "64x64"} | settings)
    scales = kind not in ("word", "grown model")
    pixels, described = grid(project, "--prompt", "<a> cat", *(["--strengths", 0.5] if scales else []))
    cells = [cell(pixels, described, 0, column) for column in range(len(described["columns"]))]
    assert np.array_equal(cells[-1], sample(project, "<a> cat", *words))
    assert np.array_equal(cells[0], sample(project, "<a> cat", *(IMAGE if kind == "references" else [])))
    assert not np.array_equal(cells[0], cells[-1])
    assert not np.array_equal(cells[1], cells[-1])
    if kind == "grown model":
        assert column(described["columns"], "label") == ["Base model", "Step 1", "Step 1 EMA", "Step 2", "Step 2 EMA"]
        project.refuses("--strengths", words=("grid", "run", "--out", "grid.png", "--strengths", 1))

    exported = files_in(project.run / "exports")
    project.gesso("export", "run")
    assert files_in(project.run / "exports") == exported
    assert files_in(project.run / "superseded/1/exports") == {
        name: contents for name, contents in exported.items() if "000002" in name
    }

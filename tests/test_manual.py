"""The manual agrees with the program, and its walk-through runs."""

import os
import re
import shutil
import tomllib

import pytest
from support import MINIATURE, Project, call
from tasks import add_copies, add_partners

from tools.photographs import write_photographs
from tools.programs import BUILD, GESSO, ROOT
from tools.standin.fill import write_fill

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_settings_page_is_what_the_declarations_give(tmp_path):
    call(BUILD / "bin/gesso-describe", "settings", tmp_path / "settings.md")
    assert (ROOT / "docs/settings.md").read_text() == (tmp_path / "settings.md").read_text(), "Run ./dev lint --fix"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_every_command_and_flag_that_is_named_exists():
    completion = (BUILD / "packaging/gesso.bash").read_text()
    flags = {command: words.split() for command, words in re.findall(r"([a-z-]+)\) words='(.*)'", completion)}
    named = [
        found
        for page in PAGES
        for found in re.findall(r"(?:^|`|python )gesso ([a-z-]+)([^`#\n]*)", page.read_text(), re.MULTILINE)
    ]
    assert {command for command, _ in named} - {"--version"} == flags.keys()
    for command, rest in named:
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(flags.get(command, [])), rest


STAND_INS = {
    "black-forest-labs/FLUX.2-klein-base-4B": "flux2-klein-base-4b",
    "Tongyi-MAI/Z-Image-Turbo": "z-image-turbo",
    "Tongyi-MAI/Z-Image": "z-image",
    "stabilityai/stable-diffusion-xl-base-1.0": "sdxl-base",
    "stable-diffusion-v1-5/stable-diffusion-v1-5": "sd1.5",
}


@pytest.mark.parametrize("number", range(len(blocks("tasks.md", "toml"))))
def test_each_tasks_example_trains(standin, tmp_path, number):
    """With a stand-in for the model, for two steps."""
    config = blocks("tasks.md", "toml")[number]
    name = re.search('path = "(.*)"', config)[1]
    model = standin(STAND_INS[name]) if name in STAND_INS else write_fill(standin("flux1-dev"), tmp_path / "fill")
    project = Project(tmp_path, model).with_one_picture()
    if "helper" in config:
        project.train()
        shutil.copy(project.run / "exports/cat-000004.safetensors", tmp_path / "helper.safetensors")
    for folder in ("after", "before", "cats", "edges", "masks", "liked"):
        add_copies(project, folder)
    add_partners(project, "worse")
    for picture in ("street.png", "door.png"):
        shutil.copy(project.photos / "coffee.png", tmp_path / picture)
    project.config.write_text(config.replace(name, str(model)))
    small = {f"data.{index}.resolution": 64 for index in range(config.count("[[data]]"))}
    assert len(project.train(small | {"train.steps": 2, "sample.steps": 2, "output.dir": "example"})) == 2


def test_the_first_fine_tune(tmp_path):
    """With the miniature in place of the model, and fewer steps."""
    write_photographs(tmp_path / "photos")
    shutil.copytree(MINIATURE, tmp_path / "black-forest-labs/FLUX.2-klein-base-4B")
    start, *rest = blocks("first-fine-tune.md", "sh")
    environment = os.environ | {"PATH": f"{GESSO.parent}:{os.environ['PATH']}"}
    call("bash", "-ec", start, cwd=tmp_path, env=environment)
    [config] = blocks("first-fine-tune.md", "toml")
    written, shown = tomllib.loads((tmp_path / "gesso.toml").read_text()), tomllib.loads(config)
    assert all(table == "version" or table in written for table in shown)
    assert written["data"][0].keys() == shown["data"][0].keys()
    small = config.replace("= 2000", "= 2").replace("= 250", "= 1").replace("= 1024", "= 64")
    (tmp_path / "gesso.toml").write_text(small.replace("[sample]", "[sample]\nsteps = 2"))
    script = "".join(rest).replace("001000", "000001").replace("=3000", "=3")
    call("bash", "-ec", script, cwd=tmp_path, env=environment)
    assert {"cat.png", "grid.png", "mochi.safetensors"} <= {file.name for file in tmp_path.iterdir()}
    assert (tmp_path / "runs/photos/exports/photos-000003.safetensors").exists()
    assert (tmp_path / "runs/photos-2/config.toml").exists()
    assert len(list(tmp_path.glob("runs/photos-sweep/*/exports/*-000002.safetensors"))) == 2

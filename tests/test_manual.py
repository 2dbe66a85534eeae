"""The manual agrees with the program, and its walk-through runs."""

import os
import re
import shutil

import pytest
from support import MINIATURE, call

from tools.photographs import write_photographs
from tools.programs import BUILD, GESSO, ROOT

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


def test_the_first_fine_tune(tmp_path):
    """With the miniature in place of the model, and fewer steps."""
    write_photographs(tmp_path / "photos")
    shutil.copytree(MINIATURE, tmp_path / "black-forest-labs/FLUX.2-klein-base-4B")
    start, *rest = blocks("first-fine-tune.md", "sh")
    environment = os.environ | {"PATH": f"{GESSO.parent}:{os.environ['PATH']}"}
    call("bash", "-ec", start, cwd=tmp_path, env=environment)
    [config] = blocks("first-fine-tune.md", "toml")
    (tmp_path / "gesso.toml").write_text(re.sub(r"= (1000|250)\b", "= 2", config).replace("= 1024", "= 64"))
    script = "".join(rest).replace("001000", "000002").replace("=1500", "=3")
    call("bash", "-ec", script, cwd=tmp_path, env=environment)
    assert (tmp_path / "cat.png").exists()
    assert (tmp_path / "runs/photos/exports/photos-000003.safetensors").exists()
    assert (tmp_path / "runs/photos-2/config.toml").exists()

"""The host's folders include one way only, in the order of the table in docs/architecture.md."""

import re
import tomllib

from support import call

from tools.programs import GESSO, ROOT

HOST = ROOT / "host"
SOURCES = {file.relative_to(HOST): file.read_text() for file in sorted(HOST.glob("*/*"))}
LAYERS = re.findall(r"^\| `host/(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def upward_includes(sources):
    return [
        f"{file} includes {folder}/{header}"
        for file, text in sources.items()
        for folder, header in re.findall(r'^\s*#\s*include ["<](?:\.\./)?(\w+)/(.+)[">]', text, re.MULTILINE)
        if folder in LAYERS[LAYERS.index(file.parts[0]) + 1 :]
    ]


def test_the_table_has_each_folder_once():
    assert sorted(LAYERS) == sorted({file.parts[0] for file in SOURCES})


def test_no_folder_includes_a_later_one():
    assert upward_includes(SOURCES) == []
    [some] = [file for file in SOURCES if file.name == "order.h"]
    assert upward_includes({some: '#include "plan/plan.h"'}) == ["data/order.h includes plan/plan.h"]


def test_only_the_planner_and_what_follows_it_see_the_whole_plan():
    below = LAYERS[: LAYERS.index("plan")]
    assert [file for file, text in SOURCES.items() if file.parts[0] in below and re.search(r"\bPlan\b", text)] == []


def test_the_host_names_no_component_outside_the_importers():
    """The keys of adapter files, such as lora_A, are words of those formats."""
    kinds = "family|adapter|objective|optimizer"
    names = set(re.findall(rf"^  (?:{kinds}) (\w+)", call(GESSO, "plugins").stdout, re.MULTILINE))
    assert {"lora", "dora", "lokr", "denoising", "adamw", "sdxl"} <= names
    defaults = tomllib.loads((ROOT / "share/components.toml").read_text())["defaults"]
    assert {defaults["adapter"], defaults["objective"]} <= names
    names -= {"adafactor"}  # the advice for a full fine-tune that does not fit
    pattern = rf'"({"|".join(names)})\\?"|(?i:dora|lokr|loha)'
    found = {str(file): re.findall(pattern, text) for file, text in SOURCES.items() if file.parts[0] != "import"}
    assert {file: words for file, words in found.items() if words} == {}

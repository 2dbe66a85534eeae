"""`gesso settings` and the error for an unknown key. `Imported` holds the other trainers' names to the importers."""

import fnmatch
import json
import re
import tomllib

import pytest
from importing import all_settings, last_part, unlisted
from support import call, refusal

from tools.programs import GESSO, ROOT

RULES = {file: file.read_text() for file in sorted((ROOT / "share/import").glob("*.toml"))}


def search(*words):
    return call(GESSO, "settings", *words).stdout


def test_every_other_name_leads_to_a_real_setting():
    keys = {setting["key"] for setting in all_settings()["settings"]}
    names = all_settings()["other_names"]
    assert {key for other in names for key in other["keys"]} - keys == set()
    assert all(other["keys"] or other["note"] for other in names)
    trainers = {trainer for other in names for trainer in other["trainers"]}
    assert trainers == {tomllib.loads(text)["name"] for text in RULES.values()}


def is_known(name, words):
    """The importers put some names together, such as a part's with "_learning_rate"."""
    cuts = [(name[:place], name[place + 1 :]) for place, letter in enumerate(name) if letter == "_"]
    return name in words or any({start, start + "_"} & words and {end, "_" + end} & words for start, end in cuts)


def test_every_listed_name_is_one_that_the_import_knows():
    code = "".join(file.read_text() for file in (ROOT / "host/import").glob("*.cpp"))
    for text in RULES.values():
        rules = tomllib.loads(text)
        words = set(re.findall(r"\w+", code + text[: text.index("\n[names]")]))
        assert [
            name for name in " ".join(rules["names"].values()).split() if not is_known(last_part(name), words)
        ] == []
        patterns = " ".join([*rules["not_needed"].values(), *rules["unsupported"].values()]).split()
        for name in " ".join(rules["related"].values()).split():
            assert any(fnmatch.fnmatch(name, pattern) for pattern in patterns), name


def test_a_name_with_the_wrong_target_would_be_noticed():
    key = {"key": "network_dim", "stated": True, "targets": {"adapter.alpha": 4}}
    assert unlisted({"trainer": "kohya", "keys": [key]}) == {"network_dim": {"adapter.alpha"}}


@pytest.mark.parametrize(
    ("word", "key"),
    [
        ("linear_alpha", "adapter.alpha"),
        ("Enable-Bucket=true", "data.buckets"),
        ("gradient checkpointing", "memory.recompute"),
        ("t5xxl", "model.t5"),
        ("data.0.resolution", "data.resolution"),
        ("d_coef", "optimizer.d_coef"),
        ("prodigy", "optimizer.name"),
        ("preservation", "data.regularize"),
    ],
)
def test_the_best_match_comes_first(word, key):
    assert json.loads(search("--json", word))["settings"][0]["key"] == key


def test_it_prints_the_type_the_default_and_the_help():
    assert search("--", "--network_dim").splitlines() == [
        "network_dim (kohya, musubi-tuner) is adapter.rank",
        "",
        "adapter.rank = 16",
        "  The rank of each matrix's update (network dim)",
        "  Takes a whole number from 1 to 4096",
    ]


def test_it_says_why_a_setting_is_not_needed():
    swap = search("blocks_to_swap")
    assert "(kohya, musubi-tuner) is not needed: the memory planner chooses that. See memory.stream\n" in swap
    assert 'memory.stream = "auto"' in swap
    assert "(kohya, diffusers) is not needed: Gesso always caches" in search("cache_latents")
    assert "(kohya, musubi-tuner) is not needed: Gesso loads data" in search("max_data_loader_n_workers")


def test_a_word_that_matches_nothing_is_refused():
    refusal(call(GESSO, "settings", "netwrok_dim", status=2), "Did you mean network_dim?")


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("adapter.network_dim", "That is a setting of kohya, musubi-tuner. Did you mean adapter.rank?"),
        ("data.0.captions.shuffle_caption", "Did you mean data.captions.shuffle?"),
        ("train.blocks_to_swap", "not needed: the memory planner chooses that. Remove it, or see memory.stream."),
        ("train.persistent_data_loader_workers", "not needed: Gesso loads data and starts its processes itself"),
        ("memory.offload_input", "unknown key memory.offload_input. Did you mean memory.offload_inputs?"),
    ],
)
def test_an_unknown_key_may_be_another_trainers(project, key, words):
    project.refuses(f"unknown key {key}", words, settings={key: 1}, words=("plan",))

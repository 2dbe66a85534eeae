"""Runs `gesso import`, and reads what it wrote."""

import fnmatch
import functools
import json
import re
import shutil
import tomllib

from support import call

from tools.programs import GESSO, ROOT

SECRET = "made-up-secret"
# What a key sets in some jobs only, in place of what it is known for.
SIDE_EFFECTS = {
    "the script": "*",
    "arch": "model.edit",
    "base_model_name": "model.*",
    "dataset_type": "data.inputs",
    "embedding_learning_rate": "optimizer.lr",
    "final_validation_prompt": "sample.*",
    "instance_data_dir": "data.*",
    "learning_rate": "*.text_encoder*",
    "learning_rate_te1": "adapter.text_encoders",
    "learning_rate_te2": "adapter.text_encoders",
    "push_to_hub": "output.hub.private",
    "type": "objective.name",
    "validation_prompt": "sample.*",
    "validation_prompts": "sample.*",
}


def flat(value, key=""):
    if isinstance(value, dict) or key in ("data", "embeddings"):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for inner, one in items for name, leaf in flat(one, f"{key}.{inner}".strip(".")).items()}
    return {key: value}


@functools.cache
def all_settings():
    """Every word has the empty one in it."""
    return json.loads(call(GESSO, "settings", "--json", "").stdout)


def last_part(key):
    return key.rpartition(".")[2].lstrip("-")


@functools.cache
def keys_by_other_name(trainer):
    keys = {}
    for other in all_settings()["other_names"]:
        if trainer in other["trainers"]:
            keys.setdefault(last_part(other["name"]), set()).update(other["keys"])
    return keys


def unlisted(report):
    """The keys that were carried over under a name for which `gesso settings` gives none of their targets."""
    settings = {setting["key"] for setting in all_settings()["settings"]} - {"sample.prompts"}
    found = {}
    for key in report["keys"]:
        name, targets = last_part(key["key"]), {re.sub(r"\.\d+\.", ".", target) for target in key["targets"]} & settings
        targets -= set(fnmatch.filter(targets, SIDE_EFFECTS.get(name, "")))
        listed = keys_by_other_name(report["trainer"]).get(name, set())
        if key["stated"] and targets and not listed & targets and name not in map(last_part, targets):
            found[key["key"]] = targets
    return found


class Imported:
    def __init__(self, project, file, env=None):
        project.config.unlink()
        printed = project.gesso("import", file, "-o", "gesso.toml", "--json", env=env).stdout
        assert SECRET not in printed + project.config.read_text()
        self.report = json.loads(printed)
        self.values = flat(tomllib.loads(project.config.read_text()))
        self.fates = {key["key"]: key["fate"] for key in self.report["keys"] if key["stated"]}
        assert set(self.fates.values()) <= {"carried over", "not needed", "unsupported"}
        assert all(key["remark"] or key["targets"] for key in self.report["keys"])
        assert not unlisted(self.report), f"Add to [names] in the rules: {unlisted(self.report)}"

    def has(self, expected):
        assert {key: self.values.get(key) for key in expected} == expected, self.values

    def unsupported(self):
        return {key for key, fate in self.fates.items() if fate == "unsupported"}


def own(project, name, env=None):
    shutil.copytree(ROOT / "tests/foreign" / name.split("/")[0], project.folder, dirs_exist_ok=True)
    return Imported(project, name.split("/")[1], env)

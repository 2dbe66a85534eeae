"""Runs `gesso import`, and reads what it wrote."""

import json
import shutil
import tomllib

from tools.programs import ROOT

SECRET = "made-up-secret"


def flat(value, key=""):
    if isinstance(value, dict) or key in ("data", "embeddings"):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for inner, one in items for name, leaf in flat(one, f"{key}.{inner}".strip(".")).items()}
    return {key: value}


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

    def has(self, expected):
        assert {key: self.values.get(key) for key in expected} == expected

    def unsupported(self):
        return {key for key, fate in self.fates.items() if fate == "unsupported"}


def own(project, name, env=None):
    shutil.copytree(ROOT / "tests/foreign" / name.split("/")[0], project.folder, dirs_exist_ok=True)
    return Imported(project, name.split("/")[1], env)

"""Whatever keys a config has, the import's report accounts for each exactly once."""

import json
import random
import re
import shlex
import tomllib
from collections import Counter

import pytest
import yaml
from support import call

from tools.programs import GESSO, ROOT

SAMPLES = {
    "ai-toolkit/by-hand.yaml": "ai-toolkit",
    "ai-toolkit/page.json": "ai-toolkit",
    "diffusers/train.sh": "diffusers",
    "kohya/config.toml": "kohya",
    "kohya/dataset.toml": "kohya",
    "kohya/gui.json": "kohya",
    "musubi/config.toml": "musubi-tuner",
    "musubi/dataset.toml": "musubi-tuner",
    "onetrainer/config.json": "onetrainer",
    "simpletuner/backends.json": "simpletuner",
    "simpletuner/config.json": "simpletuner",
}
ROUNDS = 4
# These keys are parts of one value, and have lines of their own beside that value's.
WITHIN_A_TEXT = r"^(optimizer_args|network_args|optimizer_config|additional_parameters|prompts)\."


def read(file):
    text = file.read_text()
    if file.suffix == ".sh":  # shortened flags are reported under their whole names
        flags = re.findall(r"--(\w+)(?:[= ](\"[^\"]*\"|[^\s\\-]\S*))?", text[text.index(".py") :])
        return {name: value.strip('"') or True for name, value in flags if name not in ("train_batch", "gradient_acc")}
    config = {".toml": tomllib.loads, ".yaml": yaml.safe_load}.get(file.suffix, json.loads)(text)
    if "secrets" in config:  # OneTrainer's are reported as one key
        config["secrets"] = "none"
    return json.loads(json.dumps(config))  # without YAML's shared tables


def written(config, file):
    if file.suffix != ".sh":
        return json.dumps(config)
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in config.items()]
    return shlex.join(["python", "train_dreambooth_lora_flux.py", *flags])


def holds_tables(value):
    return isinstance(value, dict) or (isinstance(value, list) and all(isinstance(one, dict) for one in value))


def tables(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value:
        if inner and holds_tables(inner):
            yield from tables(inner)


def last_word(key):
    return key.rpartition(".")[2].removeprefix("--")


def known_names(trainer):
    rules = tomllib.loads((ROOT / f"share/import/{trainer}.toml").read_text())
    patterns = " ".join([names for table in ("not_needed", "unread", "unsupported") for names in rules[table].values()])
    return sorted(word for word in patterns.split() if word.isidentifier())


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_key_is_accounted_for_exactly_once(tmp_path, sample):
    file, chance, imported = ROOT / "tests/foreign" / sample, random.Random(sample), 0
    for number in range(4 * ROUNDS):
        config = read(file)
        for index, table in enumerate(list(tables(config))):
            for key in [key for key, value in table.items() if not holds_tables(value) and chance.random() < 0.05]:
                del table[key]
            table[f"zz_made_up_{index}"] = chance.choice([0, 3, 0.5, True, False, "", "words", None, [1, 2]])
            for key in chance.sample(known_names(SAMPLES[sample]), 2):
                table.setdefault(key, chance.choice([0, 1]))
        (tmp_path / "source").write_text(written(config, file))
        result = call(GESSO, "import", "source", "-o", f"{number}.toml", "--json", cwd=tmp_path, status=(0, 2))
        if result.returncode == 2:  # a key that it needs is gone, or another method is asked for
            continue

        stated = [key for key in json.loads(result.stdout)["keys"] if key["stated"]]
        assert all(key["fate"] and (key["remark"] or key["targets"]) for key in stated)
        assert max(Counter(key["key"] for key in stated).values()) == 1
        reported = Counter(last_word(key["key"]) for key in stated if not re.search(WITHIN_A_TEXT, key["key"]))
        given = Counter(
            last_word(key)
            for table in tables(config)
            for key, value in table.items()
            if not (value and holds_tables(value))
        )
        assert {name: reported[name] for name in given} == given
        if (imported := imported + 1) == ROUNDS:
            return
    pytest.fail(f"only {imported} were imported; the last: {result.stderr}")

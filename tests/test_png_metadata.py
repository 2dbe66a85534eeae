"""What a PNG says of how it was drawn, and the samples of step 0."""

import json
import re
import shutil

import numpy as np
from PIL import Image

AWKWARD = 'a "red" circle, 猫 & <b>é</b> \\ 😀\nNegative prompt: none\nSteps: 99, Seed: 1, Size: 8x8, Model: x'
JOINER = "\u2060"


def metadata(file):
    with Image.open(file) as picture:
        picture.verify()  # the checksums of its chunks
    return json.loads(Image.open(file).info["gesso"])


def as_forge_reads(file):
    """Its last line has the settings, and the first line that starts with "Negative prompt:" ends the prompt."""
    words, _, settings = Image.open(file).info["parameters"].rpartition("\n")
    prompt, *negative = re.split(r"\n\s*Negative prompt: ?", "\n" + words)
    pairs = re.findall(r'(\w[\w ]*): ("(?:[^"\\]|\\.)*"|[^,]*)', settings)
    assert len(pairs) == len(dict(pairs))
    return prompt[1:], negative, {key: json.loads(value) if value[0] == '"' else value for key, value in pairs}


def test_a_users_text_stays_text(project, standin):
    name = 'my, "cat": v2'
    project.model = shutil.copytree(standin("sd1.5"), project.folder / "secret" / name)
    negative = "flou, 模糊\nNegative prompt: again"
    words = "--negative", negative, "--seed", 7, "--steps", 2, "--guidance", 2.5, "--sampler", "dpmpp_2m"
    project.gesso("sample", "--model", project.model, "--prompt", AWKWARD, "--size", "64x32", "--out", "a.png", *words)
    file = project.folder / "a.png"
    assert metadata(file) == {
        "prompt": AWKWARD,
        "negative_prompt": negative,
        "seed": 7,
        "sampler": "dpmpp_2m",
        "steps": 2,
        "cfg": 2.5,
        "width": 64,
        "height": 32,
        "model": name,
    }
    prompt, [shown], settings = as_forge_reads(file)
    assert (prompt.replace(JOINER, ""), shown.replace(JOINER, "")) == (AWKWARD, negative)
    assert settings == {
        "Steps": "2",
        "Sampler": "DPM++ 2M",
        "CFG scale": "2.5",
        "Seed": "7",
        "Size": "64x32",
        "Model": name,
        "RNG": "CPU",
    }
    assert Image.open(file).info["parameters"].count("Steps:") == 1
    assert b"secret" not in file.read_bytes()


def test_a_runs_samples_start_with_the_base_model_and_name_their_step(project):
    settings = {"sample.prompts": [{"prompt": "a red circle", "seed": 3}], "sample.steps": 2, "optimizer.lr": 0.03}
    project.train(settings | {"train.steps": 2})
    first, last = (project.run / f"samples/cat-00000{step}-1.png" for step in (0, 2))
    written = first.stat().st_mtime_ns
    project.train(settings)
    assert project.names("samples") == [f"cat-00000{step}-1.png" for step in (0, 2, 4)]
    assert first.stat().st_mtime_ns == written

    words = "sample", "--config", "gesso.toml", "--prompt", "a red circle", "--seed", 3, "--steps", 2
    project.gesso(*words, "--out", "base.png")
    not_utf_8 = shutil.copy(project.run / "exports/cat-000002.safetensors", project.folder / "caf\udce9.safetensors")
    project.gesso(*words, "--out", "half.png", "--adapter", f"{not_utf_8}:0.5")
    assert np.array_equal(Image.open(first), Image.open(project.folder / "base.png"))
    assert not np.array_equal(Image.open(first), Image.open(last))
    base = metadata(project.folder / "base.png")
    assert (base["prompt"], base["seed"], base["model"]) == ("a red circle", 3, "model")
    assert metadata(first) == base | {"step": 0}
    assert metadata(last) == base | {"step": 2, "adapters": [{"name": "cat-000002", "strength": 1}]}
    assert metadata(project.folder / "half.png") == base | {"adapters": [{"name": "caf\ufffd", "strength": 0.5}]}
    shown = as_forge_reads(last)[2]
    assert (shown["Adapters"], shown["Training step"], shown["CFG scale"]) == ("cat-000002: 1", "2", "1")


def test_a_run_that_starts_afresh_draws_step_0_again(project):
    settings = {"train.steps": 1, "sample.steps": 1}
    project.train(settings | {"sample.prompts": ["a cat"]})
    shutil.rmtree(project.run / "checkpoints")
    project.train(settings | {"sample.prompts": ["a dog"]})
    prompts = [
        metadata(project.run / where / "cat-000000-1.png")["prompt"] for where in ("samples", "superseded/1/samples")
    ]
    assert prompts == ["a dog", "a cat"]

"""Runs Gesso as a user would."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tools.photographs import write_photographs
from tools.programs import BUILD, GESSO, PROBE, ROOT, read_metrics, set_flags

DEVICE = os.environ.get("GESSO_TEST_DEVICE", "cpu")
MINIATURE = ROOT / "demo/model"
TEST_PLUGINS = BUILD / "lib/test-plugins"

READS_JPEG_XL = any(Path("/usr/lib").glob("*/vips-modules-*/vips-jxl.so"))  # Ubuntu 22.04's libvips does not

SEPARATE_PARTS = {
    "StableDiffusionXLPipeline": {},
    "StableDiffusion3Pipeline": {"clip_l": "text_encoder", "clip_g": "text_encoder_2", "t5": "text_encoder_3"},
    "FluxPipeline": {"clip_l": "text_encoder", "t5": "text_encoder_2", "vae": "vae"},
    "FluxFillPipeline": {"clip_l": "text_encoder", "t5": "text_encoder_2", "vae": "vae"},
    "StableDiffusionPipeline": {},
}
OF_THE_OTHERS = {"llm": "text_encoder", "vae": "vae"}

CONFIG = """version = 1

[model]
path = "{model}"

[[data]]
path = "photos"
resolution = 64

[train]
steps = 4
device = "{device}"
precision = "fp32"

[cache]
dir = "cache"

[output]
dir = "run"
name = "cat"
"""


def release_data(name):
    """A path in the published configs and tokenizers, which are not part of the repository."""
    path = Path(os.environ.get("GESSO_RELEASE_DATA", ROOT.parent / "shared/data")) / name
    if not path.exists():
        pytest.skip(f"{name} is not there; GESSO_RELEASE_DATA names the folder of published configs and tokenizers")
    return path


def call(*command, status=0, **options):
    result = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, errors="replace", timeout=600, **options
    )
    assert result.returncode in (status if isinstance(status, tuple) else [status]), result.stderr
    return result


def refusal(result, *words):
    """Checks that there is one message, and that it has these words."""
    assert ("\n" + result.stderr).count("\nerror: ") == 1, result.stderr
    message = result.stderr[result.stderr.index("error: ") :]
    for word in words:
        assert str(word) in message
    return message


class Project:
    """A folder with a config and photographs. Settings are by dotted keys, and change the config for one command."""

    def __init__(self, folder, model=MINIATURE, program=GESSO):
        self.folder, self.model, self.program = folder, model, program
        self.photos = write_photographs(folder / "photos")
        self.config = folder / "gesso.toml"
        self.run = folder / "run"
        self.config.write_text(CONFIG.format(model=model, device=DEVICE))

    def own_model(self):
        """Switches to a copy of the model, which the test may damage."""
        copy = shutil.copytree(self.model, self.folder / "model")
        self.config.write_text(self.config.read_text().replace(str(self.model), "model"))
        self.model = copy
        return copy

    def with_one_picture(self):
        for file in self.photos.iterdir():
            if file.stem != "coffee":
                file.unlink()
        return self

    def add_picture(self, name, picture, caption=b"a picture", **options):
        file = self.photos / name
        file.parent.mkdir(exist_ok=True, parents=True)
        picture.save(file, **options)
        if caption is not None:
            file.with_suffix(".txt").write_bytes(caption)
        return file

    def gesso(self, *words, settings=None, status=0, env=None):
        environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
        return call(self.program, *words, *set_flags(settings or {}), status=status, cwd=self.folder, env=environment)

    def start(self, settings, env=None):
        """Starts training. What it prints goes to the file `printed`."""
        with (self.folder / "printed").open("w") as printed:
            return subprocess.Popen(
                [self.program, "train", *set_flags(settings)],
                cwd=self.folder,
                stderr=printed,
                stdout=printed,
                env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            )

    def wait_until(self, process, condition):
        while not condition():
            assert process.poll() is None or condition(), (self.folder / "printed").read_text()
            time.sleep(0.002)

    def wait_for_step(self, process, step):
        metrics = self.run / "metrics.jsonl"
        self.wait_until(process, lambda: metrics.exists() and metrics.read_text().count("\n") >= step)

    def wait_for_words(self, process, words):
        self.wait_until(process, lambda: words in (self.folder / "printed").read_text(errors="replace"))

    def train(self, settings=None, *words):
        self.gesso("train", *words, settings=settings)
        return read_metrics(self.folder / (settings or {}).get("output.dir", "run"))

    def plan(self, settings=None, *words):
        return json.loads(self.gesso("plan", "--json", *words, settings=settings).stdout)

    def refuses(self, *expected, settings=None, words=("train",)):
        return refusal(self.gesso(*words, settings=settings, status=2), *expected)

    def probe(self, command, settings=None):
        dump = self.folder / "dump.safetensors"
        call(PROBE, command, dump, "plan", self.config, *set_flags(settings or {}))
        return dump

    def uses(self, settings=None):
        """Each use of a picture in the run: its name, caption, cut and whether it is mirrored."""
        printed = call(PROBE, "uses", "plan", self.config, *set_flags(settings or {})).stdout
        return [json.loads(line) for line in printed.split("\n")[:-1]]

    def single_file(self):
        """The model in its original layout, and the settings that name the parts which that file lacks."""
        file = self.probe("single-file").rename(self.folder / "single.safetensors")
        [index] = self.model.glob("*model_index.json")
        separate = SEPARATE_PARTS.get(json.loads(index.read_text())["_class_name"], OF_THE_OTHERS)
        parts = {option: self.model / folder for option, folder in separate.items()}
        return file, {f"model.{option}": folder for option, folder in (parts | {"tokenizers": self.model}).items()}

    def names(self, subfolder):
        return sorted(path.name for path in (self.run / subfolder).iterdir())


def disk(path, **faults):
    settings = {f"MOCK_DISK_{name.upper()}": value for name, value in (faults | {"path": path}).items()}
    return settings | {"LD_PRELOAD": BUILD / "lib/mocks/libmock_disk.so"}


def column(metrics, key):
    return [line[key] for line in metrics]


def results(metrics):
    return [[line[key] for key in ("step", "epoch", "loss", "lr", "grad_norm", "samples")] for line in metrics]


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def read_tensors(file):
    """As copies, so that the file may be written again."""
    from safetensors.torch import load_file

    return {name: tensor.clone() for name, tensor in load_file(file).items()}


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    if actual.equal(expected):
        return 0
    return ((actual - expected).norm() / expected.norm()).item()

"""Runs Gesso on the mock GPU."""

import shutil
from collections import Counter
from dataclasses import dataclass

import pytest
from PIL import Image
from support import Project, column, release_data

from tools import mock_gpu
from tools.programs import read_metrics
from tools.standin.hollow import write_hollow

needs_mock = pytest.mark.skipif(not mock_gpu.IS_BUILT, reason=mock_gpu.NOT_BUILT)

# One for each of the six commonest buckets at 1024 px.
SIZES = [(1024, 1024), (1152, 896), (896, 1152), (1216, 832), (832, 1216), (1344, 768)]


@dataclass
class Result:
    printed: str
    metrics: list
    record: Counter

    @property
    def taken(self):
        return self.printed.partition("Fast paths taken:")[2].partition("Not taken:")[0]

    @property
    def not_taken(self):
        return self.printed.partition("Not taken:")[2]

    @property
    def warnings(self):
        return [line for line in self.printed.splitlines() if line.startswith("warning: ") and "which cuts" not in line]


def on_mock(project, settings, *words, command="train", status=0, env=None, complaint=None, **card):
    """`card` has the mock's options. Unless a `complaint` is expected, the mock must have none."""
    environment = mock_gpu.environment(project.folder, **card) | (env or {})
    done = project.gesso(command, "--device", "cuda", *words, settings=settings, status=status, env=environment)
    complaints = [line for line in done.stderr.splitlines() if line.startswith("mock GPU: ")]
    assert [complaint in line for line in complaints] == [True] if complaint else not complaints, complaints
    run = project.folder / settings.get("output.dir", "run")
    metrics = read_metrics(run) if (run / "metrics.jsonl").exists() else []
    return Result(done.stdout + done.stderr, metrics, mock_gpu.read_record(project.folder))


def assert_trains_as(metrics, expected, within=1e-4):
    for key in ("loss", "grad_norm"):
        assert column(metrics, key) == pytest.approx(column(expected, key), rel=within), f"Mismatched {key}"


def hollow_project(folder, release, sizes=SIZES):
    """A full-size model, and a picture of each size."""
    model = write_hollow(folder / "model", release_data(f"releases/{release}"), release_data("tokenizers"))
    project = Project(folder, model)
    shutil.rmtree(project.photos)
    for number, size in enumerate(sizes):
        project.add_picture(f"{number}.png", Image.new("RGB", size, (number, 90, 200)), b"wall %d" % number)
    project.config.write_text(
        project.config.read_text().replace("resolution = 64", "resolution = 1024").replace('"fp32"', '"bf16"')
    )
    return project

"""A task with extra forwards, one with a side network and one with new tokens, on two ranks and on the mock GPU."""

import json
import math

import pytest
from on_mock import assert_trains_as, needs_mock, on_mock
from parity import difference
from PIL import Image
from ranks import RUN, assert_same_change, assert_same_metrics, on
from support import Project
from tasks import add_partners

from tools.programs import read_metrics

CONTROL = {"data.0.inputs": ["other"], "sample.images": ["other/coffee.png"]}
TASKS = {
    "dpo": ("flux1-dev", {"objective.name": "dpo", "objective.beta": 10, "data.0.rejected": "other"}),
    "controlnet": ("sdxl-base", CONTROL | {"adapter.name": "controlnet"}),
    "tokens": ("sdxl-base", {"embeddings.0.token": "<a>", "data.0.trigger": "<a>", "adapter.name": "locon"}),
    "flux-controlnet": ("flux1-dev", CONTROL | {"adapter.name": "controlnet"}),
    "slider": ("z-image", {"objective.name": "slider", "objective.positive": "red", "objective.negative": "a blue"}),
    "editing": ("flux2-klein-base-4b", CONTROL | {"adapter.name": "loha"}),
}
SAMPLED = {"model.max_tokens": 16, "sample.prompts": ["<a> cat"], "sample.steps": 2, "sample.size": "64x64"}


def prepared(standin, tmp_path, task):
    release, settings = TASKS[task]
    project = Project(tmp_path, standin(release))
    add_partners(project, "other")
    return project, SAMPLED | settings


def assert_same_sample(run, expected):
    [ours], [theirs] = ([Image.open(file) for file in sorted(one.glob("samples/*"))[-1:]] for one in (run, expected))
    assert difference(ours, theirs).max() <= 1


def margins(metrics):
    return [line["objective"]["margin"] for line in metrics if "objective" in line]


@pytest.mark.parametrize("task", ["dpo", "controlnet", "tokens", "flux-controlnet"])
def test_two_ranks_under_fsdp_give_the_same_run(standin, tmp_path, monkeypatch, task):
    monkeypatch.setenv("GESSO_STRICT_POOL", "1")
    project, settings = prepared(standin, tmp_path, task)
    settings |= RUN | {"output.export_every": 1, "output.keep_exports": "all", "sample.every": 3}
    alone = project.train(settings | {"output.dir": "alone"})
    project.train(settings | on(2, "fsdp"))
    assert json.loads((project.run / "plan.json").read_text())["strategy"] == "fsdp"
    assert_same_metrics(project.run, tmp_path / "alone")
    assert_same_change(project.run, tmp_path / "alone")
    assert_same_sample(project.run, tmp_path / "alone")
    assert margins(read_metrics(project.run)) == pytest.approx(margins(alone), abs=1e-6)


@needs_mock
@pytest.mark.parametrize(
    ("task", "more"),
    [
        *((task, {"compile.name": "cuda-graph"}) for task in ("dpo", "controlnet", "tokens", "slider", "editing")),
        ("flux-controlnet", {"memory.stream": "all", "memory.recompute": "all", "memory.offload_optimizer": True}),
    ],
)
def test_the_mock_gpu_gives_the_cpus_run_with_no_fallback(standin, tmp_path, task, more):
    project, settings = prepared(standin, tmp_path, task)
    settings |= {"train.steps": 6, "data.0.holdout": 1, "optimizer.name": "sgd", "optimizer.lr": 0.01}
    expected = project.train(settings | {"train.device": "cpu", "output.dir": "cpu"})
    result = on_mock(project, settings | more)
    assert result.warnings == []
    assert_trains_as(result.metrics, expected)
    assert_same_sample(project.run, tmp_path / "cpu")
    assert margins(result.metrics) == pytest.approx(margins(expected), abs=1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("mock", marks=needs_mock)])
def test_dpo_starts_at_ln_2_in_bf16(standin, tmp_path, device):
    """Its default beta multiplies by 2,500 whatever the model and its reference round differently."""
    project, settings = prepared(standin, tmp_path, "dpo")
    del settings["objective.beta"]
    settings |= {"train.precision": "bf16", "train.steps": 1, "sample.prompts": []}
    [line] = on_mock(project, settings).metrics if device == "mock" else project.train(settings)
    assert line["loss"] == pytest.approx(math.log(2), rel=1e-5)


@needs_mock
def test_a_helper_joins_the_loras_copies_on_the_mock_gpu(project):
    project.train({"output.dir": "helper", "optimizer.lr": 0.01, "adapter.rank": 3, "adapter.targets": ["all"]})
    settings = SAMPLED | {"adapter.helper": "helper/exports/cat-000004.safetensors", "data.0.holdout": 1}
    expected = project.train(settings | {"train.device": "cpu", "output.dir": "cpu"})
    result = on_mock(project, settings)
    assert_trains_as(result.metrics, expected)
    assert_same_sample(project.run, project.folder / "cpu")

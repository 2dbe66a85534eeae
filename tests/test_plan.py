"""`gesso plan` knows a model only by tracing it on meta tensors."""

import json

import pytest
import torch
from diffusers import FluxTransformer2DModel
from support import Project, call, column, release_data
from torch.utils.flop_counter import FlopCounterMode

from tools import reference
from tools.programs import PROBE

LARGE = {"data.0.resolution": 256, "train.batch_size": 2, "data.0.repeats": 2}


def test_it_needs_only_config_files_and_writes_nothing(project):
    model = project.own_model()
    expected = project.plan({"memory.budget": "1GiB"})
    for file in model.glob("*/*"):
        if "config" not in file.name:
            file.unlink()
    before = set(project.folder.rglob("*"))
    assert project.plan({"memory.budget": "1GiB"}) == expected
    assert set(project.folder.rglob("*")) == before
    assert (expected["family"], expected["samples"], expected["updates"], expected["budget_bytes"]) == ("flux1", 6, 4, 2**30)
    assert expected["wrap_classes"] == list(expected["blocks"]) == FluxTransformer2DModel._no_split_modules
    assert expected["exclusions"] == expected["excluded"] == []


@pytest.mark.parametrize(
    "settings",
    [{}, {"compile.name": "eager"}, {"memory.recompute": "all"}, {"adapter.name": "none", "train.accumulation": 2}],
)
def test_the_forecast_is_close_to_the_measured_peak(project, settings):
    settings = LARGE | settings | {"train.epochs": 1}
    assert project.plan(settings)["peak_bytes"] == pytest.approx(max(column(project.train(settings), "peak_bytes")), rel=0.1)


def test_flops_are_those_that_pytorch_counts(standins, tmp_path):
    project = Project(tmp_path, standins["flux1-dev"])
    for file in project.photos.iterdir():
        if file.stem != "coffee":
            file.unlink()
    settings = {"adapter.name": "none", "train.steps": 1, "model.max_tokens": 16}
    [passes] = reference.read_updates(project.probe("batches", settings))
    transformer = FluxTransformer2DModel.from_pretrained(project.model / "transformer")
    with FlopCounterMode(display=False) as counter:
        reference.accumulate(transformer, passes)
    # The counter passes over the CPU's attention. Its rule for flash attention is two products forward and five back.
    tokens = 16 + passes[0]["latents"][0, 0].numel() // 4
    attention = 4 * 7 * 2 * tokens**2 * transformer.inner_dim
    assert set(counter.get_flop_counts()["Global"]) == {torch.ops.aten.addmm, torch.ops.aten.mm}
    assert project.plan(settings)["flops"] == counter.get_total_flops() + attention


def test_auto_recomputes_only_when_it_must_and_a_run_that_cannot_fit_is_refused(project):
    settings = LARGE | {"train.batch_size": 8, "data.0.repeats": 8}
    keeping, recomputing = (project.plan(settings | {"memory.recompute": policy}) for policy in ("none", "all"))
    assert project.plan(settings | {"memory.budget": f"{keeping['peak_bytes']}B"})["recompute"] == "none"
    tight = {"memory.budget": f"{keeping['peak_bytes'] - 1}B"}
    assert project.plan(settings | tight)["peak_bytes"] == recomputing["peak_bytes"] < keeping["peak_bytes"] / 2
    project.refuses("budget", "memory.recompute", settings=settings | tight | {"memory.recompute": "none"})
    project.refuses("train.batch_size", settings=settings | {"memory.budget": f"{recomputing['peak_bytes'] - 1}B"})
    project.refuses("1.0 MiB", "weights", settings={"memory.budget": "1MiB"}, words=["plan"])


@pytest.mark.parametrize(("release", "parameters"), [("flux1-dev", 11_901_408_320), ("flux1-schnell", 11_891_178_560)])
def test_the_real_releases(tmp_path, release, parameters):
    folder = release_data(f"releases/{release}")
    project = Project(tmp_path, folder)
    asked = {}
    for line in call(PROBE, "tensors", "plan", project.config).stdout.splitlines():
        part, name, shape = line.split("\t")
        asked.setdefault(part, {})[name] = ",".join(map(str, json.loads(shape)))
    published = {file.stem: dict(line.split("\t") for line in file.read_text().splitlines()) for file in folder.glob("shapes/*.tsv")}
    assert asked == published

    settings = {"data.0.resolution": 1024, "train.precision": "bf16", "memory.budget": "32GiB", "sample.prompts": ["a cat"]}
    plan = project.plan(settings, "--device", "cuda")
    assert plan["resident_bytes"]["frozen"] == 2 * parameters
    assert plan["blocks"] == {"FluxTransformerBlock": 19, "FluxSingleTransformerBlock": 38}
    assert plan["recompute"] == "all"

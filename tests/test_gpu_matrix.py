"""Families, strategies, memory settings, adapters and optimizers on the mock GPU, against the CPU.

GESSO_MOCK_CASES is how many combinations to run, or "all".
"""

import itertools
import json
import os
import random

import pytest
import torch
from axes import FAMILIES, OPTIMIZERS, UNPADDED, covering
from on_mock import assert_trains_as, needs_mock, on_mock
from parity import difference
from PIL import Image
from safetensors.torch import load_file
from support import Project, relative_error, results

from tools.programs import BUILD

pytestmark = needs_mock

AXES = {
    "family": {name: {} for name in FAMILIES},
    "strategy": {name: {"compile.name": name} for name in ("eager", "fused", "autotune", "cuda-graph")},
    "memory": {
        "resident": {},
        "passes": {"memory.pass_size": 1},
        "recompute": {"memory.recompute": "all"},
        "selective": {"memory.recompute": "selective"},
        "inputs": {"memory.recompute": "all", "memory.offload_inputs": True},
        "pinned": {"memory.stream": 3, "memory.pin": True},
        "mapped": {"memory.stream": "all", "memory.pin": False, "memory.stream_encoders": True},
        "state": {"memory.offload_optimizer": True, "train.ema.decay": 0.9},
        "int8": {"memory.quantize": "int8"},
    },
    "adapter": {name: {"adapter.name": name} for name in ("lora", "dora", "lokr", "none")},
    "optimizer": {name: {"optimizer.name": name} for name in OPTIMIZERS},
}
RUN = {
    "train.steps": 4,
    "train.batch_size": 2,
    "data.0.holdout": 1,
    "sample.prompts": ["a red circle"],
    "sample.steps": 2,
}


def offloads_optimizer(memory, adapter):
    return memory == "state" or (adapter == "none" and memory in ("pinned", "mapped"))


def makes_sense(case):
    _, strategy, memory, adapter, optimizer = case
    return not (
        (strategy == "cuda-graph" and memory in ("inputs", "pinned", "mapped", "state"))
        or (adapter == "none" and memory == "int8")
        or (optimizer.startswith("prodigy") and offloads_optimizer(memory, adapter))
    )


def chosen_cases():
    """A seeded order of all that make sense. The first few have every value of every axis, and are the default."""
    cases = list(filter(makes_sense, itertools.product(*AXES.values())))
    first = covering(cases, tuple)
    random.Random(0).shuffle(cases)
    wanted = os.environ.get("GESSO_MOCK_CASES", len(first))
    return (first + [case for case in cases if case not in first])[: None if wanted == "all" else int(wanted)]


def apart(name):
    return {"output.dir": name, "cache.dir": f"cache-{name}"}


def assert_exports_as_the_cpu(project, run):
    for name in ("cat-000004.safetensors", "cat-000004-ema.safetensors"):
        ours, theirs = (load_file(project.folder / one / "exports" / name) for one in (run, "cpu"))
        assert relative_error(*(torch.cat([one[key].flatten() for key in theirs]) for one in (ours, theirs))) < 1e-3


@pytest.mark.parametrize("case", chosen_cases(), ids="-".join)
def test_it_trains_as_on_the_cpu_whenever_the_queued_work_runs(standin, tmp_path, case):
    family, strategy, memory, adapter, optimizer = case
    project = Project(tmp_path, standin(family))
    settings = RUN | ({} if family == "sdxl-base" else {"model.max_tokens": 16})
    for axis, value in zip(AXES.values(), case, strict=True):
        settings |= axis[value]
    if family in UNPADDED and strategy == "cuda-graph":
        settings["train.accumulation"] = 2  # each length of caption has its own graph, and some must come again
    expected = project.train(settings | apart("cpu") | {"compile.name": "eager", "train.device": "cpu"})

    for order in ["late", "now"] + ["early"] * (memory in ("inputs", "pinned", "mapped", "state")):
        result = on_mock(project, settings | apart(order), order=order)
        assert_trains_as(result.metrics, expected)
        assert result.metrics[-1]["holdout_loss"] == pytest.approx(expected[-1]["holdout_loss"], rel=1e-4)
        assert (
            difference(*(Image.open(tmp_path / run / "samples/cat-000004-1.png") for run in (order, "cpu"))).max() <= 1
        )
        assert (("rms_modulate" if family in UNPADDED else "group_norm") in result.taken) == (strategy != "eager")
        assert (result.record["calls of row kernel"] > 0) == (strategy != "eager")
        assert (result.record["replays"] > result.record["captures"] > 0) == (strategy == "cuda-graph")
        # These have a kernel only for tensors of one shape that they step together, and offloading may part them.
        stacks = optimizer in ("adafactor", "came", "muon")
        assert "the optimizer" in result.taken or (stacks and offloads_optimizer(memory, adapter))


@pytest.mark.covering(release=["sdxl-base", "flux2-klein-base-4b"])
@pytest.mark.parametrize("release", FAMILIES)
def test_bordered_weights_train_as_plain_ones_on_every_layer(standin, tmp_path, release):
    project = Project(tmp_path, standin(release))
    settings = RUN | {"adapter.targets": ["all"], "adapter.rank": 5, "optimizer.lr": 3e-3, "train.ema.decay": 0.9}
    settings |= {"adapter.text_encoders": True} if release == "sdxl-base" else {"model.max_tokens": 16}
    expected = project.train(settings | apart("cpu") | {"compile.name": "eager", "train.device": "cpu"})
    result = on_mock(project, settings | apart("mock"))
    assert json.loads((tmp_path / "mock/plan.json").read_text())["levers"]["ample"]
    assert_trains_as(result.metrics, expected)
    assert_exports_as_the_cpu(project, "mock")


@pytest.mark.parametrize("away", [{"memory.offload_optimizer": True}, {"train.ema.place": "host"}], ids=str)
def test_what_waits_in_ram_is_whole_whenever_the_side_stream_runs(project, away):
    settings = {"train.steps": 4, "train.accumulation": 3, "train.ema.decay": 0.9, "optimizer.name": "schedule_free"}
    expected = project.train(settings | apart("cpu") | {"train.device": "cpu"})
    for order in ("late", "now", "early"):
        assert_trains_as(on_mock(project, settings | away | apart(order), order=order).metrics, expected)
        assert_exports_as_the_cpu(project, order)


def test_dropout_and_the_limits_on_norms_and_values_work_under_cuda_graphs(project):
    settings = {
        "adapter.rank_dropout": 0.2,
        "adapter.module_dropout": 0.2,
        "adapter.max_norm": 0.01,
        "train.max_grad_value": 1e-3,
        "optimizer.name": "sgd",
        "optimizer.lr": 10,
        "data.0.repeats": 4,
    }
    expected = project.with_one_picture().train(settings | apart("cpu") | {"train.device": "cpu"})
    result = on_mock(project, settings | apart("mock") | {"compile.name": "cuda-graph"})
    assert_trains_as(result.metrics, expected)
    assert result.record["replays"] > 0


@pytest.mark.parametrize(
    ("card", "more", "paths"),
    [
        ("H100", {"train.precision": "bf16"}, ["cuDNN kernel for attention"]),
        (4090, {"train.precision": "bf16", "compile.matmul": "fp8"}, ["flash kernel", "8-bit kernel for linear"]),
        ("H100", {"train.precision": "bf16", "compile.matmul": "fp8"}, ["fused 8-bit kernel for linear"]),
        (3060, {"train.precision": "bf16", "compile.matmul": "int8"}, ["fused 8-bit kernel for linear"]),
        ("T4", {"train.precision": "fp16", "compile.matmul": "int8"}, ["memory-efficient", "8-bit kernel for linear"]),
    ],
)
def test_each_card_takes_its_fastest_path_in_16_bits(project, card, more, paths):
    """Rounding to 16 or 8 bits hides little from the CPU's run in fp32, so the two orders must agree to the bit."""
    settings = {"train.steps": 4, "train.batch_size": 2}
    expected = project.train(
        settings | apart("cpu") | {"train.device": "cpu", "memory.quantize": more.get("compile.matmul", "none")}
    )
    late, now = (on_mock(project, settings | more | apart(order), card=card, order=order) for order in ("late", "now"))
    assert results(late.metrics) == results(now.metrics)
    assert_trains_as(late.metrics, expected, within=0.15 if "compile.matmul" in more else 0.05)
    for path in [*paths, "CUDA graphs"]:
        assert path in late.taken
    assert not late.warnings


@pytest.mark.parametrize("plugin", ["mocks/mock-plugins/compile", "mocks/mock-plugins/optimizers", "gesso/plugins/sd3"])
def test_the_conformance_suite_passes(project, plugin):
    assert " passed " in on_mock(project, {}, BUILD / f"lib/{plugin}.so", command="check-plugin").printed

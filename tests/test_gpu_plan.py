"""The plan against LibTorch's real allocator, with full-size hollow models on the mock GPU.

With GESSO_MOCK_ROWS set, every row of "What fits" in docs/memory.md is run and printed. One writes up to 50 GB.
"""

import json
import os
import re
import shutil

import pytest
from on_mock import SIZES, hollow_project, needs_mock, on_mock
from support import Project, call, release_data

from tools import mock_gpu
from tools.programs import BUILD, read_metrics

pytestmark = needs_mock
GIB = 2**30
TIMED_UPLOAD = 2**25 + 4096  # what measuring the rate of uploads pins for a moment, whatever the plan
FULL = {"adapter.name": "none", "optimizer.name": "adafactor", "train.weights": "bf16", "optimizer.lr": 1e-5}
FUSED = {"compile.name": "fused"}
INPUTS = {"data.0.inputs": "copies", "sample.images": "copies/0.png"}
QUANTIZE = {"memory.quantize": "auto"}
# The release, the card's GiB, and more settings. The first seventeen are the manual's table. On the largest card the
# allocator never comes near its cap, at which it would tidy up.
ROWS = {
    "klein-9b": ("flux2-klein-9b", 6, QUANTIZE),
    "sdxl": ("sdxl-base", 8, {"train.batch_size": 3, "memory.pass_size": 3, "data.0.repeats": 3}),
    "flux1": ("flux1-dev", 6, QUANTIZE),
    "flux2": ("flux2-dev", 12, QUANTIZE),
    "sdxl-full": ("sdxl-base", 10, FULL),
    "klein-9b-full": ("flux2-klein-9b", 16, FULL | {"memory.host_budget": "64GiB"}),
    "sd1.5": ("sd1.5", 4, QUANTIZE),
    "z-image": ("z-image", 6, QUANTIZE),
    "anima": ("anima", 6, QUANTIZE),
    "krea2": ("krea2-raw", 8, QUANTIZE),
    "qwen-image": ("qwen-image", 12, QUANTIZE),
    "kontext": ("flux1-dev", 8, QUANTIZE | INPUTS),
    "qwen-edit": ("qwen-image-edit-2511", 12, QUANTIZE | INPUTS),
    "sdxl-controlnet": ("sdxl-base", 12, FULL | INPUTS | {"adapter.name": "controlnet"}),
    "flux1-controlnet": ("flux1-dev", 16, FULL | INPUTS | {"adapter.name": "controlnet"}),
    "sdxl-dpo": ("sdxl-base", 8, {"objective.name": "dpo", "data.0.rejected": "copies"}),
    "sdxl-pivotal": ("sdxl-base", 8, {"adapter.name": "locon", "embeddings.0.token": "<a>", "data.0.trigger": "<a>"}),
    "sd3-graphs": ("sd3.5-medium", 24, {"compile.name": "cuda-graph"}),
    "sdxl-graphs": ("sdxl-base", 11, {}),
    "flux1-graphs": ("flux1-dev", 48, {}),
    "flux1-int8": ("flux1-dev", 24, {"compile.matmul": "int8"}),
    "flux1-24": ("flux1-dev", 24, {}),
    "free-flux1": ("flux1-dev", 80, {"memory.recompute": "all", "memory.stream": "all", "memory.offload_inputs": True}),
    "free-sdxl": ("sdxl-base", 80, {"memory.recompute": 60, "train.batch_size": 3, "data.0.repeats": 3} | FUSED),
    "free-sd3-full": ("sd3.5-medium", 80, FULL | FUSED | {"train.accumulation": 2, "data.0.repeats": 2}),
    "free-klein-4b": (
        "flux2-klein-4b",
        80,
        {"memory.quantize": "nf4", "memory.recompute": 20, "adapter.name": "dora"} | FUSED,
    ),
    "free-deterministic": ("flux2-klein-4b", 80, {"train.deterministic": True, "memory.recompute": "all"} | FUSED),
    "free-eager": ("flux2-klein-4b", 80, {"compile.name": "eager", "memory.recompute": "all", "memory.stream": 9}),
}
BASE = {
    "memory.host_budget": "32GiB",
    "memory.save_in_background": False,
    "train.steps": 100,
    "output.export_every": 100,
    "output.keep": 1,
    "sample.prompts": ["a cat", "a dog"],
    "sample.steps": 2,
}


@pytest.fixture(autouse=True)
def no_large_files_left(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def train_until(project, settings, step, **card):
    """All gradients are zero here, so the run is stopped before the last step would refuse to export."""
    process = project.start(settings | {"train.device": "cuda"}, mock_gpu.environment(project.folder, hollow=1, **card))
    project.wait_for_step(process, step)
    process.terminate()
    printed = project.folder / "printed"
    assert process.wait() == 143, printed.read_text()
    assert "mock GPU: " not in printed.read_text()
    return printed.read_text(), mock_gpu.read_record(project.folder)


@pytest.mark.parametrize("row", ROWS if os.environ.get("GESSO_MOCK_ROWS") else ["klein-9b", "sdxl-graphs"])
def test_a_plan_that_fits_the_card_holds_through_six_buckets_a_sample_and_a_save(tmp_path, row):
    release, gibibytes, more = ROWS[row]
    project = hollow_project(tmp_path, release)
    shutil.copytree(project.photos, tmp_path / "copies")
    settings, card = BASE | {"sample.every": len(SIZES)} | more, {"card": 4090, "mib": 1024 * gibibytes}
    encoding = on_mock(project, settings, command="cache", hollow=1, **card).record["peak_bytes"]
    printed, record = train_until(project, settings, len(SIZES) + 1, **card)

    plan = json.loads((project.run / "plan.json").read_text())
    planned = {name: phase["device"]["total"] for name, phase in plan["phases"].items()}
    updates = max(update["reserved_bytes"] for update in read_metrics(project.run))
    pairs = {
        "encoding": (planned["encoding"], encoding),
        "update": (planned["update"], updates),
        "run": (max(planned.values()), max(encoding, record["peak_bytes"])),
    }
    figures = [
        f"{name} {ours / GIB:.2f} for {held / GIB:.2f} ({ours / held - 1:+.1%})" for name, (ours, held) in pairs.items()
    ]
    host = max(phase["host"]["total"] for phase in plan["phases"].values())
    print(f"\n{row}: budget {plan['budget_bytes'] / GIB:.2f}", *figures, sep="; ")
    print(f"host {host / GIB:.2f}, of which pinned {record['peak_pinned_bytes'] / GIB:.2f}")
    print(plan["levers_text"])

    warnings = [line for line in printed.splitlines() if "warning" in line]
    assert ["is step-distilled" in line for line in warnings] == [True] * ("klein" in release), printed
    assert len(plan["buckets"]) == len(SIZES)
    assert len(project.names("samples")) == 2 * len(BASE["sample.prompts"])  # at the start, and after six steps
    assert project.names("checkpoints")
    for name, (ours, held) in pairs.items():
        assert held <= ours <= 1.08 * held, name
    assert record["peak_pinned_bytes"] <= max(host, TIMED_UPLOAD)


@pytest.mark.parametrize("row", ["sd1.5", "z-image", "anima", "krea2", "qwen-image"])
def test_a_lora_with_captions_of_the_full_length_fits(tmp_path, row):
    """The published configs come without a tokenizer, so the plan is for the longest text that the model takes."""
    release, gibibytes, more = ROWS[row]
    project = Project(tmp_path, release_data(f"releases/{release}"))
    settings = BASE | more | {"data.0.resolution": 1024, "train.precision": "bf16", "adapter.rank": 16}
    printed = on_mock(project, settings, "--json", command="plan", card=4090, mib=1024 * gibibytes, hollow=1).printed
    plan = json.loads(printed)
    assert max(phase["device"]["total"] for phase in plan["phases"].values()) <= plan["budget_bytes"] < gibibytes * GIB


def test_qwen_images_frozen_modulations_leave_the_gpu_first(tmp_path):
    project = Project(tmp_path, release_data("releases/qwen-image"))
    plan = project.plan({"train.precision": "bf16", "memory.stream": 60}, "--device", "cuda")
    assert plan["phases"]["update"]["device"]["weights"] == 2 * (20_430_401_088 - 60 * 2 * (3072 + 1) * 6 * 3072)


def test_offloaded_inputs_pin_what_was_planned_and_the_batches(tmp_path):
    project = hollow_project(tmp_path, "flux2-klein-4b", SIZES[:1])
    settings = {"memory.recompute": "all", "memory.offload_inputs": True, "sample.prompts": []}
    _, record = train_until(project, BASE | settings, 2)
    planned = json.loads((project.run / "plan.json").read_text())["phases"]["update"]["host"]["total"]
    assert record["peak_pinned_bytes"] == pytest.approx(planned, rel=0.05)


@pytest.mark.parametrize("expandable", [True, False])
def test_the_model_of_the_allocator_holds_what_libtorchs_does(tmp_path, expandable):
    own = {"GESSO_TEST_DEVICE": "cuda", "PYTORCH_ALLOC_CONF": f"expandable_segments:{expandable}"}
    command = [BUILD / "bin/gesso-unit-tests", "--test-suite=allocator", "--no-skip"]
    assert "1 passed" in call(*command, env=os.environ | mock_gpu.environment(tmp_path, hollow=1) | own).stdout


def test_a_plan_that_swaps_blocks_says_what_8_bits_would_gain(tmp_path):
    project = Project(tmp_path, release_data("releases/flux1-dev"))
    settings = {"data.0.resolution": 1024, "train.precision": "bf16", "memory.host_budget": "32GiB"}

    def plan(more):
        return json.loads(on_mock(project, settings | more, "--json", command="plan", card=4090, hollow=1).printed)

    exact, free = plan({}), plan({"memory.quantize": "int8"})
    assert exact["levers"]["stream"] > free["levers"]["stream"] == 0
    assert exact["levers"]["selective"] == exact["levers"]["recompute"] > 0
    assert re.search(r'a step takes [\d.]+ s\. With memory.quantize = "int8".* swaps 0 blocks', exact["advice"])
    assert free["advice"] == ""


def test_the_levers_follow_the_measured_rate_of_uploads(tmp_path):
    project = Project(tmp_path, release_data("releases/flux2-klein-base-4b"))
    settings = {"data.0.resolution": 1024, "train.precision": "bf16", "memory.host_budget": "32GiB"}

    def levers(bus):
        printed = on_mock(
            project, settings, "--json", command="plan", card=4090, mib=14 << 10, bus=bus, hollow=1
        ).printed
        return json.loads(printed)["levers"]

    fast, slow = levers(50 * 10**9), levers(3 * 10**9)
    assert fast["stream"] > slow["stream"] == 0
    assert fast["recompute"] < slow["recompute"]


@pytest.mark.parametrize(("card", "warns"), [("H100", True), (4090, False)])
def test_8_bit_products_that_are_slower_get_a_warning(tmp_path, card, warns):
    project = hollow_project(tmp_path, "sd3.5-medium", SIZES[:1])
    settings = {"compile.matmul": "int8", "train.device": "cuda"}
    process = project.start(settings, mock_gpu.environment(tmp_path, hollow=1, card=card))
    project.wait_for_words(process, "Encoding images")
    process.kill()
    process.wait()
    assert ("a product in int8 takes 1.17 times as long as one in bf16" in (tmp_path / "printed").read_text()) == warns


@pytest.mark.falls_back
def test_under_a_limit_on_pinning_the_passes_keep_their_buffers_and_new_buckets_are_not_called_slow(tmp_path):
    project = hollow_project(tmp_path, "sd3.5-medium", SIZES[:3])
    settings = BASE | {"memory.stream": 6, "memory.pin": True, "sample.prompts": []}
    printed, record = train_until(project, settings, 3, pinned_mib=500, fault="slow-plans")
    [warning] = [line for line in printed.splitlines() if line.startswith("warning")]
    assert "refuses to pin" in warning
    assert record["faults"] >= 3
    assert record["largest_refused_buffer"] <= 2**20

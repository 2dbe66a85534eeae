"""Choosing a compile strategy, and what happens when a kernel fails."""

import pytest
import torch
from parity import UPDATE, check_update
from safetensors.torch import load_file
from support import DEVICE, TEST_PLUGINS, Project, column, relative_error

from tools.programs import read_metrics
from tools.reference.dumps import under

FLAKY = ("--plugin", TEST_PLUGINS / "faulty.so")
RUN = {"train.steps": 6, "train.batch_size": 2, "train.accumulation": 2, "optimizer.lr": 3e-3, "output.save_every": 2}


def assert_same_run(project, expected):
    for key in ("loss", "grad_norm"):
        assert column(read_metrics(project.run), key) == pytest.approx(column(expected, key), rel=1e-4)


@pytest.fixture
def eager(project):
    return project.train(RUN | {"compile.name": "eager", "output.dir": "eager"})


@pytest.mark.covering(during=["forward"], recompute=["none"])
@pytest.mark.covering(during=["backward"], recompute=["all"])
@pytest.mark.falls_back
@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("during", ["forward", "backward"])
def test_attention_that_fails_in_the_middle_of_a_run_gives_way(project, eager, during, recompute):
    settings = {"compile.name": "flaky", "compile.during": during, "compile.after": 21, "memory.recompute": recompute}
    printed = project.gesso("train", *FLAKY, settings=RUN | settings).stderr
    [line] = [line for line in printed.splitlines() if line.startswith("warning: The flaky kernel")]
    assert "flaky kernel for attention: it failed" in printed.partition("Not taken:")[2]
    assert "No execution plans" in line
    assert_same_run(project, eager)


def test_after_a_fatal_error_the_run_exits_and_its_resume_avoids_the_kernel(project, eager):
    settings = RUN | {
        "compile.name": "flaky",
        "compile.fault": "fatal",
        "compile.during": "backward",
        "compile.after": 22,
        "train.device": "cpu",  # where every call is awaited; test_gpu_faults.py has the GPU's way
    }
    assert (
        "continues without the flaky kernel for attention"
        in project.gesso("train", *FLAKY, settings=settings, status=1).stderr
    )
    assert (
        "Avoiding the flaky kernel" in project.gesso("train", *FLAKY, settings=settings | {"compile.after": 0}).stderr
    )
    assert_same_run(project, eager)


def test_a_pass_runner_may_rehearse_passes_and_have_an_update_repeated(project, eager):
    project.gesso("train", *FLAKY, settings=RUN | {"compile.name": "flaky", "compile.fault": "capture"})
    assert_same_run(project, eager)


@pytest.mark.skipif(DEVICE == "cpu", reason="it is for a real GPU; test_gpu_matrix.py replays graphs on the mock")
@pytest.mark.parametrize("more", [{}, {"memory.recompute": "all"}, {"adapter.text_encoders": True}])
def test_replayed_graphs_train_as_plain_passes_do(project, more):
    settings = RUN | more | {"train.steps": 12}
    assert "Capturing" not in project.gesso("train", settings=settings | {"compile.name": "cuda-graph"}).stderr
    assert_same_run(project, project.train(settings | {"compile.name": "eager", "output.dir": "eager"}))


@pytest.mark.covering(release=["sdxl-base"])
@pytest.mark.parametrize("release", ["sdxl-base", "flux1-dev"])
def test_autotune_is_right_and_keeps_its_choices(standin, tmp_path, release):
    project, settings = Project(tmp_path, standin(release, "SINGLE_FILE")), UPDATE | {"compile.name": "autotune"}
    check_update(project.model, project.probe("gradients", settings))
    [file] = tmp_path.glob("cache/autotune/LibTorch-*.tsv")
    choices = file.read_text()
    assert {line.split()[0] for line in choices.splitlines()} == {"linear", "convolution", "attention"}
    project.probe("gradients", settings)
    assert file.read_text() == choices
    others = {"\tflash": "\tchunked", "\tonednn": "\tblas", "\town": "\tblas", "channels last": "channels first"}
    for chosen, other in others.items():
        choices = choices.replace(chosen, other)
    file.write_text(choices + "cut off")
    check_update(project.model, project.probe("gradients", settings))


@pytest.mark.parametrize("matmul", ["int8", "fp8"])
def test_8_bit_products_stay_close_to_exact_ones_on_the_same_weights(project, matmul):
    def gradients(settings):
        dump = load_file(project.probe("gradients", {"train.steps": 1} | settings))
        return torch.cat([gradient.flatten() for gradient in under(dump, "gradients").values()])

    assert project.plan({"compile.matmul": matmul})["levers"]["quantize"] == matmul
    assert (
        1e-4
        < relative_error(gradients({"compile.matmul": matmul}), gradients({"memory.quantize": matmul}))
        < (0.05 if matmul == "int8" else 0.15)
    )


def test_rotated_products_stay_close_to_those_of_the_exact_weights(standin, tmp_path):
    project = Project(tmp_path, standin("flux1-dev", "SINGLE_FILE"))  # whose width is that of a rotation

    def gradients(matmul):
        settings = {"train.steps": 1, "model.max_tokens": 32, "compile.matmul": matmul}
        dump = load_file(project.probe("gradients", settings))
        return torch.cat([gradient.flatten() for gradient in under(dump, "gradients").values()])

    rotated = gradients("int8-rotated")
    assert relative_error(rotated, gradients("exact")) < 0.05
    assert relative_error(rotated, gradients("int8")) > 1e-3


def test_remaking_changes_no_bit_and_saves_memory(project):
    settings = RUN | {"data.0.resolution": 128, "compile.name": "fused"}
    lean, keeping = (
        project.train(settings),
        project.train(settings | {"compile.remake": False, "output.dir": "keeping"}),
    )
    assert column(lean, "loss") == pytest.approx(column(keeping, "loss"), rel=0 if DEVICE == "cpu" else 1e-5)
    if DEVICE == "cpu":  # a GPU's workspaces dwarf the miniature model
        assert lean[0]["peak_bytes"] < 0.9 * keeping[0]["peak_bytes"]
    assert lean[0]["peak_bytes"] < keeping[0]["peak_bytes"]


def test_auto_takes_graphs_on_a_gpu_only_where_they_suit(project):
    def strategy(settings):
        return project.plan({"memory.budget": "1GiB", "data.0.resolution": 256} | settings, "--device", "cuda")

    if "without nvcc" in project.gesso("plan", "--device", "cuda").stderr:
        pytest.skip("this build has no CUDA kernels")
    assert strategy({})["compile"] == "cuda-graph"
    assert strategy({"memory.stream": 1})["compile"] == "fused"

    def just_short_of(plan):
        budget = f"{plan['peak_bytes'] - 1}B"
        return strategy({"memory.budget": budget, "memory.stream_encoders": False, "memory.vae_tile": 64})

    ample = strategy({})
    lean = just_short_of(ample)
    assert (ample["levers"]["ample"], lean["levers"]["ample"], lean["compile"]) == (True, False, "cuda-graph")
    assert just_short_of(lean)["compile"] == "fused"
    assert project.plan({}, "--device", "cpu")["compile"] == "fused"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"compile.name": "cuda-graph", "train.device": "cpu"}, ["cuda-graph", "train.device"]),
        ({"compile.name": "flaky", "compile.fault": "capture", "memory.stream": 2}, ["compile.name", "memory.stream"]),
        (
            {"compile.name": "flaky", "compile.fault": "capture", "memory.offload_optimizer": True},
            ["compile.name", "memory.offload_optimizer"],
        ),
        ({"compile.matmul": "int8", "memory.quantize": "nf4"}, ["int8", "memory.quantize"]),
        ({"compile.matmul": "fp8", "adapter.name": "none"}, ["fp8", "adapter.name"]),
        ({"compile.name": "eager", "compile.matmul": "int8"}, ["compile.matmul"]),
        ({"compile.matmul": "int4"}, ['"int8", "fp8"']),
    ],
)
def test_a_choice_that_does_not_suit_is_refused(project, settings, words):
    project.refuses(*words, settings=settings, words=["train", *FLAKY])

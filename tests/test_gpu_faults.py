"""What Gesso does when CUDA, cuDNN or the driver misbehave, and that the tests notice the faults that they are for."""

import json

import pytest
from on_mock import assert_trains_as, needs_mock, on_mock
from support import TEST_PLUGINS, Project, column, results

pytestmark = needs_mock

RUN = {"train.steps": 4, "train.batch_size": 2, "optimizer.lr": 3e-3, "output.save_every": 2, "data.0.repeats": 2}
FUSED = RUN | {"compile.name": "fused"}
BF16 = {"train.precision": "bf16"}
STREAMED = FUSED | {"memory.stream": "all", "memory.pin": True}


def after_update(step):
    """The mock counts the optimizer's launches, of which the first two are its trial."""
    return 2 + step


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("cpu")).with_one_picture().train(FUSED | {"train.device": "cpu"})


@pytest.fixture
def project(project):
    return project.with_one_picture()


@pytest.mark.parametrize(
    ("fault", "order"), [("main-stream-does-not-wait", "late"), ("side-stream-does-not-wait", "early")]
)
def test_a_missing_wait_between_streams_shows(project, expected, fault, order):
    with pytest.raises(AssertionError, match=r"not finite|Mismatched"):
        assert_trains_as(on_mock(project, STREAMED, fault=fault, order=order).metrics, expected)


def test_a_host_read_during_a_capture_shows(project):
    result = on_mock(project, RUN, status=1, fault="read-in-capture", complaint="during a capture")
    assert "this is a fallback: Capturing a CUDA graph failed" in result.printed


def test_a_kernel_that_declines_shows(project):
    settings = {"compile.name": "flaky", "compile.fault": "decline"}
    result = on_mock(project, settings, "--plugin", TEST_PLUGINS / "faulty.so", status=1)
    assert "this is a fallback: of the kernels for attention, none takes" in result.printed


def test_an_optimizer_that_stays_on_the_cpu_shows(project):
    assert "fallback: The optimizer steps on the CPU" in on_mock(project, FUSED, status=1, fault="wrong-step").printed


@pytest.mark.falls_back
def test_a_failed_capture_gives_its_memory_back_and_names_its_first_error(project, expected):
    larger = {"data.0.resolution": 256, "train.steps": 2, "model.max_tokens": 16}
    result = on_mock(project, RUN | larger, fault="read-in-capture", complaint="during a capture")
    [warning] = result.warnings
    assert "operation not permitted when stream is capturing" in warning
    assert "CUDA graphs: it failed" in result.not_taken
    plain = on_mock(project, FUSED | larger | {"output.dir": "plain"})
    assert results(result.metrics) == results(plain.metrics)
    assert result.record["held_bytes"] <= plain.record["held_bytes"] + (4 << 20)


def test_an_old_driver_gets_graphs_only_by_name_and_while_they_leave_room(tmp_path):
    project = Project(tmp_path)
    result = on_mock(project, RUN | {"train.steps": 1}, driver=12020)
    assert "cuda-graph: before driver 550" in result.not_taken
    named = RUN | {"compile.name": "cuda-graph", "train.steps": 6, "output.dir": "named", "memory.budget": "150MiB"}
    result = on_mock(project, named, driver=12020, card=4090, mib=560)
    assert 0 < result.record["captures"] < 3
    assert "too little VRAM is left" in result.not_taken


@pytest.mark.parametrize(
    ("more", "card", "taken", "reason"),
    [
        ({}, {"cudnn": 91002}, "flash", "cuDNN before 9.15.1"),
        ({"train.deterministic": True}, {}, "flash", "it is not deterministic"),
        ({"compile.attention": "efficient"}, {}, "memory-efficient", ""),
        ({"compile.attention": "cudnn"}, {"card": 4090}, "cuDNN", ""),
    ],
)
def test_the_back_end_of_attention(project, more, card, taken, reason):
    result = on_mock(project, FUSED | BF16 | {"train.steps": 1} | more, **card)
    libraries = {name for name in ("cuDNN", "flash", "memory-efficient") if f"{name} kernel" in result.taken}
    assert libraries == {taken, "memory-efficient"}  # which alone takes T5's bias
    assert "chunked" not in result.taken
    assert reason in result.not_taken
    assert (result.record["calls of _scaled_dot_product_cudnn_attention"] > 0) == (taken == "cuDNN")


def test_a_back_end_that_the_card_lacks_is_refused(project):
    printed = on_mock(project, {"compile.attention": "flash"}, command="plan", status=2, card="T4").printed
    assert 'compile.attention is "flash", and it needs a GPU of compute capability 8.0' in printed


@pytest.mark.falls_back
def test_the_probe_finds_the_fault_of_an_old_cudnn(project):
    result = on_mock(project, FUSED | BF16 | {"compile.attention": "cudnn", "train.steps": 1}, cudnn=91002)
    [warning] = result.warnings
    assert "not finite for scores near -120" in warning
    assert "flash kernel" in result.taken


@pytest.mark.falls_back
def test_an_update_that_is_not_finite_is_repeated_on_the_next_back_end(project, expected):
    result = on_mock(project, RUN | BF16, fault="cudnn-gives-nan", fault_after=after_update(2))
    [warning] = result.warnings
    assert "Step 3 is not finite with the cuDNN kernel for attention" in warning
    assert_trains_as(result.metrics, expected, within=0.05)
    assert result.record["captures"] == 2


@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({}, "it failed"),
        ({"WSL_DISTRO_NAME": "Debian"}, "they can fail under WSL2"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}, "the allocator's variable"),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:128, expandable_segments:False"}, "the allocator's variable"),
    ],
)
def test_a_run_does_without_expandable_segments(project, expected, env, reason):
    result = on_mock(project, FUSED | {"train.steps": 1}, env=env, fault="no-expandable-segments")
    assert f"expandable segments: {reason}" in result.not_taken
    assert bool(result.record["faults"]) == (not env)
    assert_trains_as(result.metrics, expected[:1])


def test_the_allocators_other_settings_hold_beside_ours(project):
    def peak(name, env):
        result = on_mock(project, FUSED | {"train.steps": 1, "output.dir": name}, env=env)
        assert result.record["expansions"] > 0
        return result.metrics[0]["peak_bytes"]

    assert peak("rounded", {"PYTORCH_CUDA_ALLOC_CONF": "roundup_power2_divisions:2"}) > peak("plain", {})


def test_a_budget_above_the_free_memory_is_lowered(project):
    result = on_mock(project, FUSED | {"train.steps": 1, "memory.budget": "2GiB"}, mib=2048)
    assert "the GPU has 1.6 GiB free" in result.warnings[0]
    assert json.loads((project.run / "plan.json").read_text())["budget_bytes"] == (2048 - 400 - 512) << 20


@pytest.mark.parametrize("fault", ["blas-memory", "launch-memory", "own-launch-memory"])
def test_a_lack_of_memory_outside_the_allocator_leads_to_a_new_plan(project, expected, fault):
    result = on_mock(project, FUSED, fault=fault, fault_after=after_update(1))
    assert result.record["faults"] == 1
    [warning] = result.warnings
    assert "ran out of memory, so the step is repeated" in warning
    assert_trains_as(result.metrics, expected)


def test_encoding_that_runs_out_of_memory_is_tried_again(project, expected):
    result = on_mock(project, RUN | {"compile.name": "eager"}, fault="blas-memory")
    assert "encoding is tried again with block swap for the text encoders" in result.warnings[0]
    assert_trains_as(result.metrics, expected)


def test_autotune_keeps_no_choice_that_a_lack_of_memory_has_made(project):
    def choices(name, **card):
        settings = (
            RUN
            | BF16
            | {"compile.name": "autotune", "train.steps": 1, "output.dir": name, "cache.dir": f"{name}-cache"}
        )
        result = on_mock(project, settings, **card)
        [file] = project.folder.glob(f"{name}-cache/autotune/*.tsv")
        return {line.split("\t")[0] for line in file.read_text().splitlines()}, result.record["faults"]

    (tight, faults), (free, _) = choices("tight", fault="flash-memory"), choices("free")
    assert faults == 1
    [missing] = free - tight
    assert missing.startswith("attention")


def test_a_late_error_is_blamed_only_on_a_kernel_that_was_awaited(project, expected):
    def attempt(status, steps_first):
        return on_mock(project, RUN, status=status, fault="illegal-address", fault_after=after_update(steps_first))

    assert "more slowly up to step 103" in attempt(1, 3).printed
    assert "kernel for" not in (project.run / "avoid.txt").read_text()
    assert "continues without the fused kernel for gated_residual" in attempt(1, 1).printed
    result = attempt(0, 0)
    assert result.record["faults"] == 0
    assert "gated_residual: avoid.txt lists it" in result.not_taken
    assert_trains_as(result.metrics, expected)


@pytest.mark.parametrize("more", [{}, STREAMED | {"memory.recompute": "all", "memory.offload_inputs": True}])
def test_nothing_is_tried_on_a_gpu_that_a_library_finds_dead(project, more):
    result = on_mock(project, FUSED | more, status=1, fault="ecc", fault_after=after_update(3))
    assert "The GPU cannot go on in this process" in result.printed
    assert "The checkpoint of step 2 is safe" in result.printed
    assert not [line for line in result.warnings if "next version" in line or "could not be saved" in line]
    assert column(result.metrics, "step") == [1, 2, 3]


@pytest.mark.falls_back
def test_a_run_goes_on_where_little_memory_can_be_pinned(project, expected):
    result = on_mock(project, STREAMED | {"memory.offload_optimizer": True}, pinned_mib=1)
    assert "pinned memory: it failed" in result.not_taken
    assert "the optimizer" in result.taken
    assert_trains_as(result.metrics, expected)


def test_doctor_tries_8_bit_products_and_the_optimizers(project):
    report = on_mock(project, {}, command="doctor").printed
    for matmul in ("int8", "fp8", "int8-rotated"):
        assert f'matmul = "{matmul}" runs the fused 8-bit kernel for linear, the 8-bit kernel for linear' in report
    assert "step as on the CPU: adamw, adamw8bit" in report
    assert "never ran" not in report

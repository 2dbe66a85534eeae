"""Two ranks on mock GPUs, through LibTorch's real process group for NCCL."""

import json
import socket

import pytest
from on_mock import assert_trains_as, needs_mock, on_mock
from ranks import RUN
from support import TEST_PLUGINS

from tools.mock_gpu import environment, read_record
from tools.programs import read_metrics

pytestmark = needs_mock

TWO = RUN | {"distributed.nproc": 2, "optimizer.name": "adamw", "optimizer.lr": 3e-3}
FSDP = {"distributed.strategy": "fsdp", "adapter.name": "none"}


@pytest.mark.parametrize(("more", "order"), [({}, "late"), ({"adapter.name": "none"}, "early"), (FSDP, "late")])
def test_two_gpus_train_as_one_cpu(project, more, order):
    alone = {"distributed.nproc": 1, "distributed.strategy": "auto", "compile.name": "eager", "output.dir": "cpu"}
    expected = project.train(TWO | more | alone | {"train.device": "cpu"})
    result = on_mock(project, TWO | more, count=2, order=order, mib=4096)
    assert_trains_as(result.metrics, expected)
    assert result.record["collectives"] > 3 + len(expected)
    # A LoRA's step has two: its gradients as one buffer, and the loss with their norm.
    assert (result.record["replays"] > 0) == (result.record["collectives"] <= 3 + 1 + 2 * len(expected)) == (not more)
    context, nccl, margin = 400, 300, 512
    assert json.loads((project.run / "plan.json").read_text())["budget_bytes"] == (4096 - context - nccl - margin) << 20


@pytest.mark.parametrize(
    ("card", "advice"), [({"fault": "small-shm", "fault_rank": 1}, "--shm-size"), ({"mib": 600}, "NCCL lacks VRAM")]
)
def test_a_failure_to_connect_comes_before_the_plan_and_names_its_cause(project, card, advice):
    assert advice in on_mock(project, TWO | {"memory.budget": "190MiB"}, status=2, count=2, **card).printed
    assert not project.run.exists()


@pytest.mark.parametrize("visible", ["01", "00"])
def test_slurms_tasks_that_each_see_one_gpu(project, visible):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2, "SLURM_STEP_NODELIST": "127.0.0.1"}
        step |= environment(project.folder, count=1) | {"MASTER_PORT": probe.getsockname()[1]}
    tasks = [
        project.start(
            TWO | {"train.device": "cuda"},
            step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "CUDA_VISIBLE_DEVICES": gpu},
        )
        for rank, gpu in enumerate(visible)
    ]
    statuses, printed = [task.wait(120) for task in tasks], (project.folder / "printed").read_text()
    if visible == "00":
        assert statuses == [2, 2]
        assert "Ranks 0 and 1 have the same GPU" in printed
    else:
        assert statuses == [0, 0], printed
        alone = {"distributed.nproc": 1, "compile.name": "eager", "output.dir": "cpu", "train.device": "cpu"}
        assert_trains_as(read_metrics(project.run), project.train(TWO | alone))


def test_an_error_of_nccl_ends_the_run_with_advice_and_an_abort(project):
    result = on_mock(project, TWO, status=1, count=2, fault="network", fault_rank=1, fault_after=3)
    assert "Rank 1 lost its connection to another: NCCL reports an error" in result.printed
    assert len(result.metrics) == 1
    assert all(read_record(project.folder, rank)["aborts"] > 0 for rank in (0, 1))


def test_a_rank_whose_gpu_waits_is_not_blamed_for_a_stall(project):
    hang = {"compile.name": "flaky", "compile.fault": "hang", "compile.during": "backward", "compile.rank": 1}
    settings = TWO | hang | {"compile.after": 5, "distributed.timeout": 6}
    result = on_mock(project, settings, "--plugin", TEST_PLUGINS / "faulty.so", status=1, count=2)
    assert "Rank 1 is still in step" in result.printed

"""Starting ranks in each way, and what happens when one of them fails."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from ranks import RUN, assert_same_metrics, on
from support import DEVICE, TEST_PLUGINS, call, refusal

from tools.programs import GESSO, read_metrics, set_flags

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="these start ranks by hand, over Gloo")

FAULTY = ("--plugin", TEST_PLUGINS / "faulty.so")
SHARDED = RUN | {
    "adapter.name": "none",
    "distributed.strategy": "fsdp",
    "scheduler.name": "constant",
    "optimizer.lr": 0.01,
}
LONG = SHARDED | {"train.steps": 100000, "output.save_every": 2, "output.export_every": 100000}


@pytest.fixture
def start(project):
    """Starts `gesso train`, and kills what is left at the end."""
    started = []

    def one(settings, environment=None, before=(), words=()):
        command = [*before, GESSO, "train", *words, *set_flags(settings)]
        variables = os.environ | {name: str(value) for name, value in (environment or {}).items()}
        started.append(
            subprocess.Popen(
                [*map(str, command)],
                cwd=project.folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return started[-1]

    yield one
    for process in started:
        process.kill()
        process.communicate()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def by_hand(count, address="127.0.0.1"):
    """The variables of ranks that each have a machine."""
    shared = {"WORLD_SIZE": count, "MASTER_ADDR": address, "MASTER_PORT": free_port()}
    return [shared | {"RANK": rank} for rank in range(count)]


def wait_for_checkpoint(project):
    deadline = time.monotonic() + 120
    while not list(project.run.glob("checkpoints/step-*")):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ended(process, status, seconds=30):
    printed = process.communicate(timeout=seconds)[1]
    assert process.returncode == status, printed
    return printed


def ranks_of(launcher):
    return [int(pid) for pid in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()]


def assert_as_alone(project, settings=SHARDED):
    project.train(settings | {"output.dir": "alone"})
    assert_same_metrics(project.run, project.folder / "alone")


def assert_resumes(project):
    settings = SHARDED | {"train.steps": len(read_metrics(project.run)) + 2}
    assert "Continuing from" in project.gesso("train", settings=settings | on(2, "fsdp")).stderr
    assert_as_alone(project, settings)


def test_under_torchrun(project):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        f"--log-dir={project.folder / 'torchrun'}",
        "--no-python",
    ]
    assert "2 under FSDP" in call(*torchrun, GESSO, "train", *set_flags(SHARDED), cwd=project.folder).stderr
    assert_as_alone(project)


def test_ranks_that_are_not_told_how_many_share_their_machine(project, start):
    def two(settings):
        return [start(settings, one | {"LOCAL_RANK": one["RANK"], "LOCAL_WORLD_SIZE": ""}) for one in by_hand(2)]

    first, _ = two(SHARDED | {"distributed.shard_ranks": "machine"})
    assert "groups of 1 on one rank and of 2 on another" in ended(first, 2)
    assert "2 under FSDP" in "".join(ended(rank, 0, 120) for rank in two(SHARDED))
    assert_as_alone(project)


def test_under_srun_on_two_machines_with_caches_of_their_own(project, start):
    step = {
        "SLURM_STEP_NUM_TASKS": 3,
        "SLURM_STEP_TASKS_PER_NODE": "2,1",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": free_port(),
    }
    settings = SHARDED | {"distributed.shard_ranks": "all"}
    tasks = [step | {"SLURM_PROCID": rank, "SLURM_NODEID": rank // 2, "SLURM_LOCALID": rank % 2} for rank in range(3)]
    ranks = [start(settings | {"cache.dir": f"cache-{task['SLURM_NODEID']}"}, task) for task in tasks]
    assert "3 under FSDP" in "".join(ended(rank, 0, 120) for rank in ranks)
    assert_as_alone(project)


def test_a_batch_script_is_one_process(project, start):
    assert "Ranks" not in ended(start({}, {"SLURM_NTASKS": 8, "SLURM_PROCID": 0}), 0, 120)


PTY_STEP = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_PTY_PORT": 1}


def test_the_shell_of_srun_pty_is_one_process(project):
    own, terminal = os.openpty()
    variables = os.environ | {name: str(value) for name, value in PTY_STEP.items()}
    assert "Ranks" not in call(GESSO, "train", cwd=project.folder, env=variables, stdin=terminal).stderr
    os.close(own)
    os.close(terminal)


def test_an_srun_within_that_shell_has_ranks_and_each_says_for_whom_it_waits(start):
    step = PTY_STEP | {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": free_port()}
    first = start({"distributed.timeout": 7}, step, before=["setsid"])
    stray = start({}, step | {"SLURM_PROCID": 1, "MASTER_PORT": free_port()}, before=["setsid"])
    assert "Rank 0 of 4 is waiting for rank 1, rank 2, rank 3" in ended(first, 2)
    assert "Rank 1 of 4 is waiting for rank 0 at 127.0.0.1:" in stray.stderr.readline()


@pytest.mark.parametrize("warning", ["signal", "end"])
def test_a_job_saves_before_its_time_is_up(project, start, warning):
    end = int(time.time()) + 12
    run = start({"train.steps": 10**6, "output.save_every": 5}, {"SLURM_JOB_END_TIME": end} if warning == "end" else {})
    wait_for_checkpoint(project)
    if warning == "signal":
        run.send_signal(signal.SIGUSR1)
    printed = ended(run, 128 + (signal.SIGUSR1 if warning == "signal" else signal.SIGTERM))
    assert ("time limit is near" in printed) == (warning == "end")
    assert warning == "signal" or time.time() < end
    assert project.names("exports")[-1] == f"cat-{len(read_metrics(project.run)):06}.safetensors"
    assert project.names("checkpoints")[-1] == f"step-{len(read_metrics(project.run)):06}"


def test_rank_0_names_the_time_limit_that_another_rank_met(start):
    first, second = by_hand(2)
    start(LONG, second | {"SLURM_JOB_END_TIME": int(time.time()) + 15})
    assert "time limit is near" in ended(start(LONG, first), 128 + signal.SIGTERM)


def test_the_launcher_listens_on_loopback_only_and_takes_its_ranks_with_it(project, start):
    launcher = start(LONG | on(2, "fsdp"))
    wait_for_checkpoint(project)
    pids = ranks_of(launcher)
    sockets = {str(fd.resolve()).rpartition("[")[2][:-1] for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    assert {row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in sockets} == {"0100007F"}
    launcher.kill()
    ended(launcher, -signal.SIGKILL, 10)  # the ranks hold its standard error open for as long as they live


@pytest.mark.parametrize(("target", "number"), [("launcher", signal.SIGINT), ("rank", signal.SIGTERM)])
def test_a_signal_to_any_process_makes_all_save_and_stop(project, start, target, number):
    launcher = start(LONG | on(2, "fsdp") | {"output.save_every": 3})
    wait_for_checkpoint(project)
    os.kill(launcher.pid if target == "launcher" else ranks_of(launcher)[1], number)
    assert ended(launcher, 128 + number).count("Stopped after step") == 1
    assert f"-{len(read_metrics(project.run)):06}" in project.names("exports")[-1]
    assert project.names("checkpoints")[-1] == f"step-{len(read_metrics(project.run)):06}"
    assert_resumes(project)


def test_a_killed_rank_is_named_and_the_run_resumes(project, start):
    launcher = start(LONG | on(3, "fsdp"))
    wait_for_checkpoint(project)
    os.kill(ranks_of(launcher)[2], signal.SIGKILL)
    assert "error: Rank 2 was killed by signal 9" in ended(launcher, 1)
    assert_resumes(project)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_rank_that_dies_on_another_machine_is_named_on_all(project, start, lost):
    ranks = [start(LONG, variables) for variables in by_hand(3)]
    wait_for_checkpoint(project)
    ranks.pop(lost).kill()
    for rank in ranks:
        assert re.findall(r"error: (.*?) no longer answers", ended(rank, 1)) == [f"Rank {lost}"]


@pytest.fixture
def two_machines():
    """Two network namespaces with a cable between them."""
    names = [f"gesso-test-{os.getpid()}-{side}" for side in (0, 1)]
    commands = [f"netns add {name}" for name in names] + [
        f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"
    ]
    for side, name in enumerate(names):
        commands += [
            f"-n {name} address add 192.0.2.{side + 1}/24 dev cable",
            f"-n {name} link set cable up",
            f"-n {name} link set lo up",
        ]
    if not shutil.which("ip"):
        pytest.skip("there is no ip command")
    try:
        for command in commands:
            if error := subprocess.run(["ip", *command.split()], capture_output=True, text=True, check=False).stderr:
                pytest.skip(f"network namespaces cannot be joined here: {error.strip()}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)


def test_rank_0_whose_own_name_is_a_loopback_address_offers_the_one_that_others_reached(project, start, two_machines):
    first, second = by_hand(2, "192.0.2.1")
    ranks = [
        start(SHARDED, variables, before=["ip", "netns", "exec", name])
        for name, variables in zip(two_machines, [first | {"MASTER_ADDR": "127.0.1.1"}, second], strict=True)
    ]
    assert "2 under FSDP" in "".join(ended(rank, 0, 120) for rank in ranks)
    assert_as_alone(project)


def test_a_cut_link_ends_the_run_on_both_machines_and_it_resumes(project, start, two_machines):
    ranks = [
        start(LONG, variables, before=["ip", "netns", "exec", name])
        for name, variables in zip(two_machines, by_hand(2, "192.0.2.1"), strict=True)
    ]
    wait_for_checkpoint(project)
    call("ip", "-n", two_machines[1], "link", "set", "cable", "down")
    cut = time.monotonic()
    for index, rank in enumerate(ranks):
        assert f"error: Rank {1 - index} no longer answers" in ended(rank, 1)
    assert time.monotonic() - cut < 30
    assert_resumes(project)


def flaky(fault, during="backward", after=5):
    return {
        "compile.name": "flaky",
        "compile.fault": fault,
        "compile.during": during,
        "compile.after": after,
        "compile.rank": 1,
    }


def test_a_rank_that_hangs_ends_the_run_after_the_timeout(project):
    settings = SHARDED | on(3, "fsdp") | flaky("hang") | {"distributed.timeout": 8}
    refusal(
        project.gesso("train", *FAULTY, settings=settings, status=1), "Rank 1 is still in step", "distributed.timeout"
    )


def test_slow_sampling_on_one_rank_counts_as_progress(project):
    settings = (
        on(2) | flaky("slow", "sampling") | {"distributed.timeout": 6, "sample.prompts": ["a", "b"], "sample.steps": 30}
    )
    project.gesso("train", *FAULTY, settings=settings)
    assert len(project.names("samples")) == 4


@pytest.mark.covering
@pytest.mark.falls_back
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("fault", "during", "words"),
    [("plan", "backward", "On rank 1: The flaky kernel"), ("memory", "forward", "is repeated")],
)
def test_a_failure_in_one_rank_s_pass_has_all_repeat_the_update(project, strategy, fault, during, words):
    settings = SHARDED | {"data.0.resolution": 128}
    assert (
        project.gesso("train", *FAULTY, settings=settings | on(2, strategy) | flaky(fault, during)).stderr.count(words)
        == 1
    )
    assert_as_alone(project, settings)


def test_a_fatal_error_on_one_rank_ends_all(project):
    refusal(
        project.gesso("train", *FAULTY, settings=SHARDED | on(2, "fsdp") | flaky("fatal"), status=1),
        "On rank 1",
        "illegal memory access",
    )


def test_replicas_that_differ_are_not_saved(project):
    refusal(
        project.gesso("train", *FAULTY, settings=on(2) | {"optimizer.name": "drifting"}, status=1),
        "On rank 1",
        "weights differ",
    )
    assert not list(project.run.glob("checkpoints/*"))


def test_ranks_skip_and_give_up_together(project):
    result = project.gesso(
        "train", settings=SHARDED | on(2, "fsdp") | {"optimizer.lr": 1e30, "train.steps": 9}, status=1
    )
    assert result.stderr.count("so it is skipped") == 2
    refusal(result, "3 in a row")


def test_ranks_with_different_configs_are_refused(start):
    ranks = [start({"train.seed": variables["RANK"]}, variables) for variables in by_hand(2)]
    for rank in ranks:
        assert "train.seed" in ended(rank, 2, 120)


def test_a_rank_that_never_comes_is_named(start):
    assert "without rank 1" in ended(start({"distributed.timeout": 1}, by_hand(2)[0]), 2, 120)

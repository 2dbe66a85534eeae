"""Under a real Slurm, on one machine. `./dev slurm` runs these as root, in a network that has only loopback."""

import os
import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from ranks import RUN, assert_same_metrics
from support import call

from tools.programs import GESSO, read_metrics, set_flags

pytestmark = pytest.mark.skipif(
    "GESSO_SLURM" not in os.environ, reason="./dev slurm runs these, on daemons of their own"
)

CONFIG = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
ENDLESS = {"train.steps": 10**7, "output.save_every": 10**7, "output.export_every": 10**7}


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # version 2 needs systemd
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        call("mungekey", "--create", "--keyfile", folder / "key")
        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", f"--socket={folder}/munge", *files])]
        try:
            wait_until((folder / "munge").exists, 10)
            daemons += [subprocess.Popen([daemon, "-D"]) for daemon in ("slurmctld", "slurmd")]
            wait_until(lambda: subprocess.getoutput("sinfo --noheader --format=%T") == "idle", 60)
            yield
        finally:
            subprocess.run(["scancel", "--me", "--signal=KILL", "--full"], check=False)
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def train(settings):
    return shlex.join([str(GESSO), "train", *set_flags(settings)])


def in_interactive_shell(project, command):
    shell = shlex.join(["srun", "--ntasks=3", "--pty", "bash", "-c", command])
    return call("script", "--quiet", "--return", "--command", shell, "/dev/null", cwd=project.folder).stdout


def test_srun_gives_the_run_of_one_process(project):
    sharded = train(RUN | {"distributed.strategy": "fsdp"})
    assert "3 under FSDP" in call("srun", "--ntasks=3", "sh", "-c", sharded, cwd=project.folder).stderr
    project.train(RUN | {"output.dir": "alone"})
    assert_same_metrics(project.run, project.folder / "alone")


@pytest.mark.parametrize(
    ("command", "ranks"),
    [("{}", 1), ("nohup {} < /dev/null 2>&1 | cat", 1), ("{} --nproc 2", 2), ("srun --overlap --ntasks=3 {}", 3)],
)
def test_in_the_shell_of_srun_pty(project, command, ranks):
    printed = in_interactive_shell(project, f'[ "$SLURM_PROCID" != 0 ] || {command.format(train(RUN))}; exit')
    assert (f"{ranks} under DDP" in printed) if ranks > 1 else "Ranks" not in printed
    assert len(read_metrics(project.run)) == RUN["train.steps"]


def test_srun_pty_without_a_shell_has_ranks(project):
    assert "3 under DDP" in in_interactive_shell(project, f"exec {train(RUN)}")


def run_batch(project, *options):
    script = f"srun {train(ENDLESS)}"
    command = ["sbatch", "--wait", "--ntasks=2", "--output=printed", *options, "--wrap", script]
    status = subprocess.run(command, cwd=project.folder, timeout=300, check=False).returncode
    printed = (project.folder / "printed").read_text()
    assert "DUE TO TIME LIMIT" not in printed
    assert project.names("checkpoints") == [f"step-{len(read_metrics(project.run)):06}"]
    return status, printed


def test_sbatch_signal_saves_and_stops_ahead_of_the_limit(project):
    status, printed = run_batch(project, "--time=2", "--signal=USR1@70")
    assert status == 138, printed


def test_without_a_signal_the_end_time_does(project):
    if "SLURM_JOB_END_TIME" not in call("srun", "--time=1", "env").stdout:
        pytest.skip("Slurm tells a job its end time only from version 23.02")
    status, printed = run_batch(project, "--time=1")
    assert (status, "time limit is near" in printed) == (143, True)

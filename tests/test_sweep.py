"""gesso sweep and gesso compare."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import tomllib

import pytest
from support import Project, column, files_in, refusal

from tools.programs import GESSO, ROOT, read_metrics

SHORT = {"data.0.holdout": 1, "output.save_every": 2}
VARIED = ("--vary", "optimizer.lr=1e-3,1e-2", "--vary", "adapter.rank=2")
NAMES = ["adapter.rank=2,optimizer.lr=0.001", "adapter.rank=2,optimizer.lr=0.01"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("sweep"))
    env = {"XDG_CACHE_HOME": project.folder / "xdg", "GESSO_NO_FALLBACK": 1}
    return project, project.gesso("sweep", *VARIED, settings=SHORT, env=env)


@pytest.fixture
def runs(finished, tmp_path):
    """Copies of the sweep's two runs."""
    return [shutil.copytree(finished[0].folder / "run-sweep" / name, tmp_path / name) for name in NAMES]


def compared(project, *runs):
    return json.loads(project.gesso("compare", *runs, "--json").stdout)


def settings_of(run):
    return tomllib.loads((run / "config.toml").read_text())


def test_each_combination_is_the_run_that_train_gives_and_they_share_a_cache(finished, project):
    swept, result = finished
    folder = swept.folder / "run-sweep"
    assert sorted(path.name for path in folder.iterdir()) == NAMES
    alone = project.train(SHORT | {"optimizer.lr": 1e-2, "adapter.rank": 2})
    assert column(read_metrics(folder / NAMES[1]), "loss") == column(alone, "loss")
    assert (folder / NAMES[1] / "exports/cat-000004.safetensors").exists()
    assert {settings_of(folder / name)["cache"]["dir"] for name in NAMES} == {str(swept.folder / "cache")}
    assert result.stdout == swept.gesso("compare", folder).stdout
    assert result.stdout.splitlines()[-1].startswith("The lowest validation loss is that of")


def test_another_value_leaves_the_finished_runs_as_they_are_and_a_failure_stops_no_other(finished, project):
    folder = shutil.copytree(finished[0].folder / "run-sweep" / NAMES[0], project.folder / "run-sweep" / NAMES[0])
    before = {name: data for name, data in files_in(folder).items() if name.startswith(("exports", "metrics"))}
    varied = ("--vary", "adapter.rank=2.0", "--vary", "optimizer.lr=1e30, 0.001")
    result = project.gesso("sweep", *varied, settings=SHORT, status=1)
    assert "1 of 2 runs failed: adapter.rank=2,optimizer.lr=1e+30." in result.stderr.splitlines()[-1]
    assert result.stderr.count("It has finished already") == 1
    assert before.items() <= files_in(folder).items()
    [states] = [line.split()[1:] for line in result.stdout.splitlines() if line.startswith("State")]
    assert states == ["failed", "finished"]


@pytest.mark.parametrize("by_terminal", [True, False])
def test_a_stop_saves_and_the_same_command_goes_on(project, by_terminal):
    words = ("sweep", "--vary", "train.seed=1,2")
    project.run = project.folder / "run-sweep/train.seed=1"
    with (project.folder / "printed").open("w") as printed:
        command = [GESSO, *words, "--set", "train.steps=1000000"]
        process = subprocess.Popen(command, cwd=project.folder, stdout=printed, stderr=printed, start_new_session=True)
    project.wait_for_step(process, 2)
    (os.killpg if by_terminal else os.kill)(process.pid, signal.SIGINT)
    assert process.wait() == 128 + signal.SIGINT
    before = read_metrics(project.run)
    assert project.names("checkpoints")[-1] == f"step-{len(before):06}"
    assert list(project.run.parent.iterdir()) == [project.run]
    assert f"{len(before)} of 1000000" in (project.folder / "printed").read_text()
    if by_terminal:
        project.gesso(*words, settings={"train.steps": len(before) + 1})
        assert read_metrics(project.run)[:-1] == before
        assert len(read_metrics(project.run.with_name("train.seed=2"))) == len(before) + 1


def test_values_may_be_lists_and_any_text(project):
    hostile = '../../a, "b" $(c)/' + "é" * 200
    varied = ("--vary", f"data.0.trigger={json.dumps(hostile)},it's", "--vary", "optimizer.betas=[0.5, 0.75]")
    project.gesso("sweep", *varied, settings={"train.steps": 1})
    runs = sorted((project.folder / "run-sweep").iterdir())
    assert [settings_of(run)["data"][0]["trigger"] for run in runs] == [hostile, "it's"]
    assert all(settings_of(run)["optimizer"]["betas"] == [0.5, 0.75] for run in runs)
    assert all(run.name.isascii() and not set(run.name) & set(" '\"$()[]") and len(run.name) < 120 for run in runs)


@pytest.mark.parametrize(
    ("varied", "words"),
    [
        (["adapter.rank=2,zero"], ["adapter.rank=zero cannot be", "a whole number"]),
        (["data.0.holdout=1,6"], ["data.0.holdout=6 cannot be", "leaves none to train on"]),
        (["adapter.rank"], ["--vary adapter.rank=8,16"]),
        (["adapter.rank=2,"], ["empty value"]),
        (["optimizer.betas=[0.5,0.9"], ["never closed"]),
        (["optimizer.lr=1e-3,0.001"], ["0.001 twice"]),
        (["adapter.rank=2", "adapter.rank=4"], ["adapter.rank twice"]),
        (["output.dir=a,b"], ["cannot change output.dir"]),
        ([f"key{n}=1,2,3,4" for n in range(40)], ["1024 combinations or more", "256 at the most"]),
    ],
)
def test_nothing_trains_unless_every_combination_can(project, varied, words):
    project.refuses(*words, words=("sweep", *(f"--vary={one}" for one in varied)))
    assert not (project.folder / "run-sweep").exists()


def test_the_comparison_has_what_differs_beside_the_results(project, runs):
    comparison = compared(project, *runs)
    assert comparison["settings"] == {"optimizer.lr": [1e-3, 1e-2]}
    for run, found in zip(runs, comparison["runs"], strict=True):
        metrics = read_metrics(run)
        lowest, step = min((line["holdout_loss"], line["step"]) for line in metrics if "holdout_loss" in line)
        assert found == {
            "path": str(run),
            "name": run.name,
            "state": "finished",
            "step": 4,
            "updates": 4,
            "loss": metrics[-1]["loss"],
            "holdout_loss": metrics[-1]["holdout_loss"],
            "lowest_holdout_loss": lowest,
            "lowest_holdout_step": step,
            "seconds": pytest.approx(sum(column(metrics, "seconds"))),
            "seconds_per_update": pytest.approx(statistics.median(column(metrics, "seconds"))),
            "peak_bytes": max(column(metrics, "peak_bytes")),
        }


def test_runs_that_were_killed_are_queued_or_are_of_the_first_release(project, runs):
    killed, whole = runs
    lines = ['{"step":1,"loss":0.5,"holdout_loss":0.25}', '{"step":2,"loss":null,"holdout_loss":0.75}', '{"step":3,"lo']
    (killed / "metrics.jsonl").write_text("\n".join(lines))
    (killed / "status.json").write_text('{"state": "running"}')
    config = killed / "config.toml"
    assert "buckets = true\n" in config.read_text()
    config.write_text(config.read_text().replace("buckets = true\n", ""))  # as a release before that setting wrote it
    queued = project.folder / "other" / whole.name
    queued.mkdir(parents=True)
    (queued / "status.json").write_text('{"state": "queued"}')
    (queued / "gesso.toml").write_text("[adapter]\nrank = 2\n[train]\nsteps = 9\n")

    comparison = compared(project, killed, whole)
    assert list(comparison["settings"]) == ["optimizer.lr"]
    expected = {"state": "failed", "step": 2, "loss": 0.5, "lowest_holdout_loss": 0.25, "lowest_holdout_step": 1}
    assert (expected | {"holdout_loss": 0.75, "seconds": None}).items() <= comparison["runs"][0].items()

    comparison = compared(project, whole, queued, ROOT / "tests/stored/v1/run")
    assert column(comparison["runs"], "name") == [f"{project.folder.name}/{whole.name}", f"other/{whole.name}", "run"]
    assert comparison["settings"]["train.steps"] == [4, 9, 4]
    assert comparison["settings"]["optimizer.lr"] == [1e-2, None, 3e-3]
    assert "adapter.rank" not in comparison["settings"]
    assert column(comparison["runs"], "loss")[1:] == [None, 0.2800772190093994]

    text = project.gesso("compare", killed, whole, queued).stdout
    assert "Runs that differ in data.0.holdout may not measure the same thing" in text
    assert "0.25 at 1" in text
    assert "2 of 4" in text
    assert f"{killed.name}: The process ended without a word" in text


def test_a_folder_that_is_no_run_is_named(project):
    refusal(project.gesso("compare", "photos", status=2), project.photos, "is not a run's folder")

"""Live reports to Weights & Biases, on a mock that its own client (0.32.0) also starts and resumes runs on."""

import hashlib
import json
import signal
import socket

import mock_wandb
import pytest
from support import column, files_in

from tools.programs import read_metrics

WANDB = {"trackers.wandb": "my cats"}
SAMPLED = {"sample.prompts": [{"prompt": '<b>"a" cat', "size": "48x32", "steps": 1}], "output.save_every": 2}


@pytest.fixture
def wandb():
    with mock_wandb.serve() as server:
        yield server


def train(project, wandb, settings=None, *words, **env):
    return project.gesso("train", *words, settings=WANDB | (settings or {}), env=wandb.env | env)


def warnings(result):
    return [line for line in result.stderr.splitlines() if line.startswith("warning: ") and "which cuts" not in line]


def assert_has_metrics(run, project):
    metrics, rows = read_metrics(project.run), [row for row in run.history if row["_step"] > 0]
    assert column(rows, "_step") == column(metrics, "step")
    for key in ("loss", "lr", "grad_norm", "holdout_loss"):
        assert [row.get(key) for row in rows] == [line.get(key) for line in metrics]


def test_settings_metrics_and_samples_arrive_and_the_key_is_kept_nowhere(project, wandb):
    result = train(project, wandb, SAMPLED | {"data.0.holdout": 1, "adapter.rank": 2}, WANDB_ENTITY="a team")
    [((entity, name, run_id), run)] = wandb.runs.items()
    assert (entity, name, run.variables["displayName"]) == ("a team", "my cats", "cat")
    assert f"{wandb.url}/a%20team/my%20cats/runs/{run_id}" in result.stderr
    assert (run.config["adapter"]["rank"], run.exit_codes, warnings(result)) == (2, [0], [])
    assert_has_metrics(run, project)
    assert run.summary["loss"] == run.history[-1]["loss"]

    images = {row["_step"]: row["samples/1"] for row in run.history if "samples/1" in row}
    assert list(images) == [0, 2, 4]
    for step, image in images.items():
        png = (project.run / f"samples/cat-{step:06}-1.png").read_bytes()
        sha256 = hashlib.sha256(png).hexdigest()
        path = f"media/images/samples/1_{step}_{sha256[:20]}.png"
        described = {"_type": "image-file", "format": "png", "width": 48, "height": 32, "caption": '<b>"a" cat'}
        assert image == described | {"path": path, "sha256": sha256, "size": len(png)}  # as wandb.Image has it
        assert run.files[path] == png
    assert run.announced == list(run.files)

    assert not any("Authorization" in headers for kind, _, headers in wandb.requests if kind == "put")
    written = [*files_in(project.run).values(), result.stderr.encode(), json.dumps(run.variables).encode()]
    assert not any(mock_wandb.KEY.encode() in contents for contents in written)


def test_steps_arrive_while_it_trains_and_a_resumed_run_is_the_same_run(project, wandb):
    process = project.start(WANDB | {"train.steps": 10**6}, wandb.env)
    project.wait_until(process, lambda: any(run.history for run in list(wandb.runs.values())))
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 128 + signal.SIGTERM
    [run] = wandb.runs.values()
    steps = len(read_metrics(project.run))

    del run.streams[mock_wandb.HISTORY][-1]  # as if it had been killed before that left
    train(project, wandb, {"train.steps": steps + 2})
    assert (len(wandb.runs), run.exit_codes) == (1, [128 + signal.SIGTERM, 0])
    assert_has_metrics(run, project)
    assert column(run.history, "_runtime") == sorted(column(run.history, "_runtime"))

    train(project, wandb, {"train.steps": steps + 3}, "--from", f"run/checkpoints/step-{steps:06}")
    assert column(run.history, "_step") == list(range(1, steps + 4))


def test_what_waits_during_an_outage_arrives_once_afterwards(project, wandb):
    wandb.plan["RunResumeStatus"] = [({}, 503)]
    wandb.plan["stream"] = ["lose the answer"]
    process = project.start(WANDB | {"train.steps": 10**6}, wandb.env)
    project.wait_until(process, lambda: [kind for kind, *_ in wandb.requests].count("stream") >= 2)
    process.send_signal(signal.SIGTERM)
    process.wait()
    [run] = wandb.runs.values()
    assert_has_metrics(run, project)
    assert (project.folder / "printed").read_text().count("warning: Weights & Biases") == 1


@pytest.mark.parametrize(
    ("kind", "answer", "words"),
    [
        ("RunResumeStatus", "hang", "is slow to answer"),
        ("UpsertBucket", ({"errors": [{"message": f"no\nproject for {mock_wandb.KEY}"}]}, 200), "no project for ***"),
        ("UpsertBucket", ([1, "nonsense"], 200), "names no run"),
        ("stream", ({}, 404), "status 404"),
    ],
)
def test_a_server_that_hangs_or_refuses_costs_one_warning(project, wandb, kind, answer, words):
    wandb.plan[kind] = [answer]
    [warning] = warnings(train(project, wandb))
    assert words in warning
    assert json.loads((project.run / "status.json").read_text())["state"] == "finished"


def test_an_absent_server_costs_one_warning(project, wandb):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        [warning] = warnings(train(project, wandb, WANDB_BASE_URL=f"http://127.0.0.1:{taken.getsockname()[1]}"))
    assert "Weights & Biases failed" in warning


def test_images_that_are_refused_do_not_hold_up_the_metrics(project, wandb):
    wandb.plan["CreateRunFiles"] = [({}, 403)] * 100
    assert len(warnings(train(project, wandb, SAMPLED))) == 1
    [run] = wandb.runs.values()
    assert_has_metrics(run, project)
    assert (run.files, run.exit_codes) == ({}, [0])


def test_a_missing_key_is_said_before_the_run_starts(project, wandb):
    result = train(project, wandb, WANDB_API_KEY="")
    assert result.stderr.index("WANDB_API_KEY is not set") < result.stderr.index("Loading the model")
    assert wandb.requests == []


@pytest.mark.parametrize(
    ("name", "env", "words"),
    [
        ("team/cats", {}, "A team goes into WANDB_ENTITY"),
        ("cats", {"WANDB_MODE": "disabled"}, "WANDB_MODE is disabled"),
    ],
)
def test_the_plan_says_why_nothing_would_be_reported(project, wandb, name, env, words):
    assert words in project.gesso("plan", settings={"trackers.wandb": name}, env=wandb.env | env).stderr

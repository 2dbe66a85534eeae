"""TensorBoard's files, the webhook, and the run's status."""

import io
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from support import column, files_in
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tools.programs import read_metrics

SECRET = "made-up-secret-0123456789"


def status(project):
    return json.loads((project.run / "status.json").read_text())


@pytest.fixture
def hook():
    """A server on loopback. Its `answer` is a status, or None to hang."""
    released = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if server.answer is None:
                released.wait()
                return
            self.send_response(server.answer)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.answer = [], 200
        server.env = {"GESSO_WEBHOOK": f"http://127.0.0.1:{server.server_port}/{SECRET}", "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever).start()
        yield server
        released.set()
        server.shutdown()


def test_tensorboard_reads_each_step_once_and_the_samples(project):
    settings = {"output.save_every": 2, "sample.prompts": [{"prompt": "a cat", "size": "48x32"}], "data.0.holdout": 1}
    project.train(settings)
    metrics = project.train(settings | {"optimizer.lr": 1e-3}, "--from", "run/checkpoints/step-000002")
    events = EventAccumulator(str(project.run / "tensorboard")).Reload()
    for tag in ("loss", "lr", "grad_norm", "seconds", "peak_bytes"):
        assert [event.step for event in events.Scalars(tag)] == [1, 2, 3, 4]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(column(metrics, tag))
    assert [event.step for event in events.Scalars("holdout_loss")] == [2, 4]
    first, earlier, last = events.Images("samples/1")
    assert last.encoded_image_string == (project.run / "samples/cat-000004-1.png").read_bytes()
    assert (first.step, earlier.step) == (0, 2)
    assert (last.width, last.height) == Image.open(io.BytesIO(last.encoded_image_string)).size


def test_tensorboard_cannot_fail_a_run(project):
    project.run.mkdir()
    (project.run / "tensorboard").touch()
    assert project.gesso("train").stderr.count("TensorBoard's file was not written") == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_webhook_hears_of_progress_saves_and_the_end(project, hook, ranks):
    project.gesso(
        "train", "--nproc", ranks, settings={"output.save_every": 2, "memory.save_in_background": False}, env=hook.env
    )
    expected = [("progress", 1), ("saved", 2), ("exported", 2), ("saved", 4), ("exported", 4), ("finished", 4)]
    assert [(message["event"], message["step"]) for message in hook.heard] == expected
    assert hook.heard[0]["loss"] == read_metrics(project.run)[0]["loss"]
    assert hook.heard[-1]["exports"] == status(project)["exports"]
    assert status(project)["exports"][0] == "exports/cat-000004.safetensors"


@pytest.mark.parametrize("answer", [500, None])
def test_a_webhook_that_fails_or_hangs_changes_nothing(project, hook, answer):
    hook.answer = answer
    result = project.gesso("train", settings={"train.steps": 40, "output.save_every": 1}, env=hook.env)
    assert status(project)["state"] == "finished"
    assert result.stderr.count("The webhook failed") <= 1
    assert ("status 500" in result.stderr) == (answer == 500)
    assert 0 < len(hook.heard) < (3 if answer is None else 100)
    assert SECRET not in result.stderr


def test_a_failed_run_leaves_a_report_without_secrets_and_tells_the_webhook(project, hook):
    folder = project.folder / SECRET  # so that the error's text has it
    folder.mkdir()
    (folder / "exports").write_text("in the way")
    project.gesso("train", settings={"output.dir": folder}, env=hook.env | {"HF_TOKEN": SECRET}, status=1)
    report = (folder / "doctor.txt").read_text()
    assert all(words in report for words in ("***/exports", "LibTorch 2.", "Plugins", "Memory"))
    assert hook.heard[-1]["event"] == "failed"
    assert SECRET not in report + json.dumps(hook.heard) + (folder / "status.json").read_text()


def test_no_secret_reaches_the_run_folder(project, hook):
    result = project.gesso("train", env=hook.env | {"HF_TOKEN": SECRET})
    assert not any(SECRET.encode() in contents for contents in files_in(project.run).values())
    assert SECRET not in result.stdout + result.stderr


def test_files_ask_for_a_sample_a_save_and_a_stop(project):
    with project.start({"train.steps": 10**6, "output.save_every": 10**6, "sample.prompts": ["a cat"]}) as process:
        project.wait_for_step(process, 1)
        for request, folder in (("sample", "samples"), ("save", "exports")):  # step 0 has one, and each export two
            (project.run / f"{request}-now").touch()
            project.wait_until(process, lambda folder=folder: len(list(project.run.glob(f"{folder}/cat-*"))) == 2)
        assert status(project)["state"] == "running"
        (project.run / "stop-now").touch()
    assert (process.returncode, status(project)["state"]) == (128 + signal.SIGTERM, "stopped")
    assert project.names("checkpoints")[-1] == f"step-{len(read_metrics(project.run)):06}"

"""Exports are pushed to a server on loopback that answers as the hub does."""

import json
import os
import signal
import sys
import threading
import time

import pytest
from mock_hub import LARGE, PART, SIGNATURE, Repo, serve
from support import call, files_in, refusal

TOKEN = "hf_made_up_for_writing"
ID = "acme/cat"
PUSH = {"output.hub.repo": ID, "train.steps": 2, "output.export_every": 1, "adapter.rank": 4}
DENIED = {"status": 403, "X-Error-Message": "Storage quota exceeded"}

CLIENT = """
import sys
from huggingface_hub import HfApi
api = HfApi()
assert api.endpoint.startswith("http://127.0.0.1:")
for _ in range(2):
    api.create_repo("acme/twin", private=True, exist_ok=True)
    api.auth_check("acme/twin", write=True)
    api.upload_folder(repo_id="acme/twin", folder_path="run/exports", path_in_repo="my models/a")
assert api.model_info("acme/cat").private
for name in sys.argv[1:]:
    api.hf_hub_download("acme/cat", name, local_dir="back")
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve({}) as server:
        server.token, server.read_token = TOKEN, "hf_made_up_for_reading"
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        (tmp_path / "hf").mkdir()
        (tmp_path / "hf/token").write_text(TOKEN + "\n")
        yield server
    assert not any(TOKEN.encode() in data for data in files_in(tmp_path / "run").values())


@pytest.fixture
def gate(hub):
    """Holds the first commit back until it is set."""
    event = threading.Event()
    hub.plan("PUSH", "commit", {"first": event.wait})
    yield event
    event.set()


def asked(hub):
    return [name for name, _ in hub.asked]


def status(project):
    return json.loads((project.run / "status.json").read_text())


def is_all_pushed(project, hub):
    return hub.repos[ID].files == files_in(project.run / "exports") != {}


def test_a_whole_model_arrives_as_huggingface_hub_would_push_it(project, hub):
    settings = {"output.hub.repo": ID, "output.hub.folder": "/my models/./a/", "adapter.name": "none", "train.steps": 1}
    hub.plan("PUSH", "put", {}, {"lost": True})
    project.train(settings)
    expected = {f"my models/a/{name}": data for name, data in files_in(project.run / "exports").items()}
    assert hub.repos[ID] == Repo(private=True, files=expected, commits=[sorted(expected)])
    assert {(len(data) >= LARGE) + (len(data) > PART) for data in expected.values()} == {0, 1, 2}
    assert {name for name, token in hub.asked if not token} == {"put", "complete"}

    ours = set(asked(hub))
    hub.asked.clear()
    hub.stored.clear()
    quiet = {f"HF_HUB_DISABLE_{name}": "1" for name in ("XET", "TELEMETRY", "PROGRESS_BARS")}
    call(sys.executable, "-c", CLIENT, *expected, cwd=project.folder, env=os.environ | quiet)
    assert set(asked(hub)) == ours
    assert hub.repos["acme/twin"] == hub.repos[ID]
    assert {name: (project.folder / "back" / name).read_bytes() for name in expected} == expected

    (project.run / "exports/cat-000001/notes.txt").write_text("not Gesso's")
    hub.asked.clear()
    assert "Nothing to do" in project.gesso("train", settings=settings).stdout
    assert set(asked(hub)) == {"info", "access", "preupload"}
    assert hub.repos[ID].files == expected


@pytest.mark.parametrize(
    ("settings", "env", "words"),
    [
        ({}, {"HF_TOKEN_PATH": "none"}, "there is no token"),
        ({}, {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"),
        ({}, {"HF_TOKEN": "hf_revoked"}, "status 401: Invalid credentials in Bearer ***"),
        ({}, {"HF_TOKEN": "hf_made_up_for_reading"}, "Cannot write to acme/cat (status 403"),
        ({"output.hub.repo": "acme/open"}, {}, "acme/open is public"),
        ({"output.hub.repo": TOKEN}, {}, "perhaps a token"),
        ({"output.hub.repo": "acme/cat/../open"}, {}, "owner/name"),
        ({"output.hub.folder": "a/../b"}, {}, "output.hub.folder"),
    ],
)
def test_what_cannot_be_pushed_is_refused_before_training(project, hub, settings, env, words):
    hub.repos = {ID: Repo(), "acme/open": Repo(private=False)}
    assert TOKEN not in refusal(project.gesso("train", settings=PUSH | settings, env=env, status=2), words)
    assert not project.run.exists()
    assert set(asked(hub)) <= {"info", "access"}


def test_only_a_run_that_starts_creates_the_repository(project, hub):
    project.plan(PUSH)
    refusal(project.gesso("plan", settings=PUSH, env={"HF_TOKEN": "hf_revoked"}, status=2), "HF_TOKEN")
    project.refuses("nowhere", settings=PUSH | {"data.0.path": "nowhere"})
    assert set(asked(hub)) == {"info"}
    project.refuses("Cannot create other/cat", "rights", settings=PUSH | {"output.hub.repo": "other/cat"})
    assert not hub.repos
    assert not project.run.exists()


def test_a_failed_push_keeps_the_run_and_the_next_makes_up_for_it(project, hub):
    hub.plan("PUSH", "commit", *[DENIED] * 2)
    settings = PUSH | {"output.hub.private": False}
    result = project.gesso("train", settings=settings, status=1)
    refusal(result, "steps 1, 2 were not pushed", "Storage quota exceeded", "gesso train")
    assert "cat-000002.safetensors" in result.stdout
    assert status(project)["state"] == "failed"
    before = files_in(project.run / "exports")

    project.gesso("train", "run/config.toml")
    assert hub.repos[ID].files == before
    assert (len(hub.repos[ID].commits), hub.repos[ID].private) == (2, False)
    assert status(project)["state"] == "finished"

    hub.repos[ID].files |= {"cat-000001.safetensors": b"of another run"}
    project.gesso("train", settings=settings)
    assert is_all_pushed(project, hub)
    assert hub.repos[ID].commits[2:] == [["cat-000001.safetensors"]]


def test_a_hub_that_fails_for_a_while_costs_only_warnings(project, hub):
    hub.plan("PUSH", "info", {"status": 501})
    hub.plan("PUSH", "put", {"damage": lambda data: data[::-1]})
    result = project.gesso("train", settings=PUSH | {"adapter.rank": 16})
    assert "It is tried again at each export" in result.stderr
    assert "step 1 was not pushed" in result.stderr
    assert is_all_pushed(project, hub)


def test_what_the_hub_will_not_show_is_no_success(project, hub):
    settings = PUSH | {"train.steps": 1, "adapter.rank": 16}
    repo = hub.repos[ID] = Repo(ignored="diffusers")

    def fails(words):
        printed = refusal(project.gesso("train", settings=settings, status=1), words)
        assert SIGNATURE[1:] not in printed
        assert not repo.files

    fails(".gitignore")
    repo.ignored = "$^"
    hub.plan("PUSH", "put", {"status": 403, "body": f"<Error>{SIGNATURE}</Error>".encode()})
    fails("status 403")
    hub.verifies_at = f"http://localhost:{hub.server_port}"
    hub.asked.clear()
    fails("Cannot verify")
    assert [token for name, token in hub.asked if name == "verify"] == [None]
    hub.verifies_at = hub.url
    hub.plan("PUSH", "preupload", {"first": lambda: setattr(repo, "private", False)})
    fails("is public")
    repo.private = True
    export = project.run / "exports/cat-000001.safetensors"
    export.unlink()
    export.symlink_to(project.config)
    fails("is a link")


def test_training_waits_only_before_it_deletes_what_is_not_pushed(project, hub, gate):
    settings = PUSH | {"train.steps": 5, "output.keep_exports": 2, "distributed.nproc": 2}
    with project.start(settings) as process:
        project.wait_for_words(process, "Waiting for the push of step 1")
        time.sleep(0.5)
        assert {name[:10] for name in project.names("exports")} == {"cat-000001", "cat-000002", "cat-000003"}
        gate.set()
        assert process.wait(60) == 0
    assert [paths[0][:10] for paths in hub.repos[ID].commits] == [f"cat-00000{step}" for step in range(1, 6)]
    assert {name[:10] for name in project.names("exports")} == {"cat-000004", "cat-000005"}
    assert asked(hub).count("create") == 1


@pytest.mark.parametrize("keep", [1, "all"])
def test_a_signal_does_not_wait_for_a_push_and_the_next_run_makes_up_for_it(project, hub, gate, keep):
    settings = PUSH | {"train.steps": 3, "output.keep_exports": keep}
    with project.start(settings) as process:
        project.wait_for_words(process, "Waiting for the push of step 1")
        project.wait_until(process, lambda: "commit" in asked(hub))
        process.send_signal(signal.SIGTERM)
        assert process.wait(10) == 143
    assert "were not pushed to acme/cat" in (project.folder / "printed").read_text()
    assert status(project)["state"] == "stopped"
    project.train(settings)
    assert {name[:10] for name in hub.repos[ID].files} == {"cat-000001", "cat-000002", "cat-000003"}

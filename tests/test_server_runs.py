"""What `gesso serve` does with a run that exists: cloning, extending, removing, grids, exports and resizing."""

import contextlib
import json
import shutil
import time
import tomllib

import pytest
from PIL import Image
from safetensors.numpy import load_file
from support import Project, column, files_in
from test_server import settings, wait_for

from tools.page import Server
from tools.programs import read_metrics

TRAINED = {
    "output.save_every": 2,
    "data.0.holdout": 1,
    "adapter.rank": 4,
    "optimizer.lr": 0.01,
    "sample.prompts": ["a cat"],
    "sample.steps": 1,
}
EXPORT = "exports/cat-000004.safetensors"
# Each with a request that it would carry out.
ROUTES = {
    "run/settings": (None, {}),
    "run/adapter": (None, {"name": EXPORT}),
    "run/extend": ({"steps": 1}, {}),
    "run/remove": (b"", {}),
    "run/grid": ({}, {}),
    "run/export": ({"step": 2}, {}),
    "run/resize": ({"name": EXPORT, "rank": 1}, {}),
    "run/cancel": (b"", {"job": "grid"}),
    "bin/restore": (b"", {}),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("trained"))
    project.own_model()
    project.gesso("train", settings=TRAINED, env={"XDG_CACHE_HOME": project.folder / "xdg"})
    return project


@pytest.fixture
def run(trained, project, server):
    """A copy of that run under the server's root."""
    shutil.copytree(trained.run, project.run)
    shutil.copytree(trained.folder / "cache", project.folder / "cache")
    config = project.run / "config.toml"
    config.write_text(config.read_text().replace(str(trained.folder), str(project.folder)))
    return project.run


def wait_for_job(server, kind, state):
    deadline = time.monotonic() + 90
    while (found := server.request("/api/run", run="run")[1])["jobs"][kind]["state"] != state:
        assert found["jobs"][kind]["state"] in ("queued", "running"), found["jobs"]
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def refused(answer, status, words):
    assert (answer[0], words in answer[1].get("error", "")) == (status, True), answer


def test_each_route_needs_the_token_and_stays_inside_the_roots(trained, project, server, run):
    (project.folder / "link").symlink_to(trained.run)
    before = files_in(trained.run), files_in(run)
    wrong = {"Authorization": "Bearer " + server.token[:-1]}
    for route, (body, query) in ROUTES.items():
        assert server.request(f"/api/{route}", body, wrong, run="run", **query)[0] == 401, route
        for outside in (trained.run, "link", f"run/../../{trained.folder.name}/run"):
            assert server.request(f"/api/{route}", body, run=outside, **query)[0] == 403, route
    for route, body in (("bin", None), ("compare", {"runs": ["run"]}), ("suggest", settings())):
        assert server.request(f"/api/{route}", body, wrong)[0] == 401
    assert server.request("/api/compare", {"runs": ["run", "link"]})[0] == 403
    assert server.request("/api/suggest", settings(data=[{"path": trained.photos}]))[0] == 403
    for name in (trained.run / EXPORT, f"../link/{EXPORT}", "config.toml"):
        assert server.request("/api/run/adapter", run="run", name=name)[0] == 403
        assert server.request("/api/run/resize", {"name": name, "rank": 1}, run="run")[0] == 403
    for link, route in (("grids", "grid"), ("resized", "resize"), ("jobs", "export"), ("../.gesso-bin", "remove")):
        (run / link).symlink_to(trained.run)
        assert server.request(f"/api/run/{route}", ROUTES[f"run/{route}"][0], run="run")[0] == 403, link
        (run / link).unlink()
    assert (files_in(trained.run), files_in(run)) == before


def test_a_removed_run_waits_whole_in_the_bin(project, server, run):
    before = files_in(run)
    removed = server.request("/api/run/remove", b"", run="run")[1]["path"]
    assert (removed, run.exists()) == (str(project.folder / ".gesso-bin/run"), False)
    assert server.request("/api/runs")[1]["runs"] == []
    assert [(one["path"], one["from"]) for one in server.request("/api/bin")[1]["runs"]] == [(removed, str(run))]
    refused(server.request("/api/run/resume", b"", run=removed), 404, "in the bin")
    refused(server.request("/api/bin/restore", b"", run="photos"), 404, "not in a bin")

    shutil.copytree(project.photos, run)  # its place has been taken
    assert server.request("/api/bin/restore", b"", run=removed)[1]["name"] == "run-2"
    assert files_in(project.folder / "run-2") == before
    assert files_in(run) == files_in(project.photos)
    assert server.request("/api/bin")[1]["runs"] == []


def test_a_root_and_a_folder_with_the_users_files_are_not_removed(project, server, run):
    with contextlib.closing(Server(project.folder, "--root", run / "exports")) as holding:
        refused(holding.request("/api/run/remove", b"", run="run"), 409, "holds the root")
    with contextlib.closing(Server(run)) as itself:
        refused(itself.request("/api/run/remove", b"", run="."), 409, "holds the root")
    shutil.copytree(project.photos, run / "my photos")
    refused(server.request("/api/run/remove", b"", run="run"), 409, "also holds my photos")
    refused(server.request("/api/run/remove", b"", run="photos"), 404, "not a run's folder")
    assert not (project.folder / ".gesso-bin").exists()


def test_a_clone_has_the_same_settings_and_an_extended_run_goes_on(project, server, run):
    cloned = server.request("/api/run/settings", run="run")[1]["settings"]
    assert (cloned["adapter"], cloned["output"]) == ({"rank": 4}, {"name": "run-2", "save_every": 2})
    clone = server.request("/api/runs", cloned)[1]["path"]
    for body, words in (({}, "either steps or epochs"), ({"steps": 0}, "from 1 to"), ({"epochs": "1"}, "whole number")):
        refused(server.request("/api/run/extend", body, run="run"), 400, words)
    server.request("/api/run/extend", {"epochs": 1}, run="run")
    refused(server.request("/api/run/extend", {"steps": 1}, run="run"), 409, "cannot be extended")

    wait_for(server, "run", "finished", 9)  # five of the six images are trained
    assert column(read_metrics(run), "step") == list(range(1, 10))
    assert tomllib.loads((run / "config.toml").read_text())["train"]["steps"] == 9
    assert column(read_metrics(project.folder / clone), "loss") == column(read_metrics(run), "loss")[:4]
    compared = server.request("/api/compare", {"runs": ["run", clone]})[1]
    assert compared == json.loads(project.gesso("compare", "--json", run, clone).stdout)
    assert compared["settings"]["train.steps"] == [9, 4]


def test_a_grid_waits_for_the_gpu_outlives_the_server_and_takes_prompts_as_text(project, server, run):
    endless = server.request("/api/runs", settings(steps=10**6))[1]["path"]
    prompts = ["--out=elsewhere.png", "[a, b]", '"$(touch ran)"; <b>']
    for bad in ({"prompts": [""]}, {"prompts": "a"}, {"strengths": ["--help"]}):
        refused(server.request("/api/run/grid", bad, run="run"), 400, "should be a list of")
    assert server.request("/api/run/grid", {}, run="run")[1]["state"] == "queued"
    refused(server.request("/api/run/grid", {}, run="run"), 409, "is not done")
    refused(server.request("/api/run/remove", b"", run="run"), 409, "grid is not done")
    refused(server.request("/api/run/remove", b"", run=endless), 409, "is running")
    assert server.request("/api/run/cancel", b"", run="run", job="grid")[1]["state"] == "stopped"
    server.request("/api/run/grid", {"prompts": prompts, "strengths": [-0.5, 1]}, run="run")
    queued = server.request("/api/runs", settings())[1]["path"]
    refused(server.request("/api/run/remove", b"", run=queued), 409, "is queued")
    server.request("/api/run/stop", b"", run=endless)
    wait_for_job(server, "grid", "running")
    assert [one["state"] for one in server.request("/api/runs")[1]["runs"] if one["path"] == queued] == ["queued"]
    server.request("/api/run/stop", b"", run=queued)
    server.close()

    with contextlib.closing(Server(project.folder)) as again:
        [grid] = wait_for_job(again, "grid", "finished")["grids"]
        rows = [(row["prompt"], row["strength"]) for row in grid["metadata"]["grid"]["rows"]]
        assert sorted(rows) == sorted((prompt, strength) for prompt in prompts for strength in (-0.5, 1))
        assert again.request("/api/run/file", run="run", name=grid["file"])[1] == (run / grid["file"]).read_bytes()
        assert again.request("/api/run/grid", {}, run="run")[1]["state"] == "running"
        again.request("/api/run/cancel", b"", run="run", job="grid")
        assert wait_for_job(again, "grid", "stopped")["grids"] == [grid]
        shutil.rmtree(project.model)
        again.request("/api/run/grid", {}, run="run")
        assert str(project.model) in wait_for_job(again, "grid", "failed")["jobs"]["grid"]["message"]
        for ended in ("run", queued, endless):  # nothing that the server wrote is taken for the user's
            assert again.request("/api/run/remove", b"", run=ended)[0] == 200


def test_a_checkpoint_is_exported_and_samples_say_only_what_they_record(server, run):
    for file in run.glob("exports/cat-000002*"):
        file.unlink()
    old = run / "samples/cat-000002-1.png"
    Image.open(old).copy().save(old)  # as earlier releases wrote it
    server.request("/api/run/export", {"step": 2, "dtype": "fp16"}, run="run")
    found = wait_for_job(server, "export", "finished")
    tensors = load_file(run / "exports/cat-000002.safetensors")
    assert {value.dtype.name for name, value in tensors.items() if name.endswith(".weight")} == {"float16"}
    losses = {line["step"]: line["holdout_loss"] for line in read_metrics(run) if "holdout_loss" in line}
    assert {one["step"]: one["validation_loss"] for one in found["exports"]} == losses
    assert found["checkpoints"] == list(losses) == [2, 4]
    labels = [(one["step"], one["prompt"], one["metadata"].get("prompt")) for one in found["samples"]]
    assert labels == [(0, 1, "a cat"), (2, 1, None), (4, 1, "a cat")]

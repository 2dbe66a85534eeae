"""The API of `gesso serve`, and what it keeps out."""

import contextlib
import gzip
import http.client
import os
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest
from support import call, refusal

from tools.page import Server
from tools.programs import GESSO, ROOT, read_metrics


def settings(name="cat", steps=4, **tables):
    return {
        "model": {"path": "model"},
        "data": [{"path": "photos"}],
        "train": {"steps": steps, "device": "cpu"},
        "output": {"name": name},
    } | tables


def wait_for(server, run, state, step=0):
    deadline = time.monotonic() + 90
    while (found := server.request("/api/run", run=run)[1])["state"] != state or found["step"] < step:
        assert time.monotonic() < deadline, found
        assert found["state"] != "failed" or state == "failed", found
        time.sleep(0.02)
    return found


def test_everything_needs_the_token_and_the_right_host_and_origin(server):
    for route in ("/", "/main.js", "/api/runs", "/api/nothing"):
        for body in (None, b"{}"):
            assert server.request(route, body, {"Authorization": "Bearer " + server.token[:-1]})[0] == 401
    assert server.request("/api/runs", headers={"Authorization": ""}, token=server.token)[0] == 200
    own = f"127.0.0.1:{server.port}"
    for headers, status in (
        ({"Host": "other.test"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": f"http://{own}"}, 200),
        ({"Host": "proxy.test", "Origin": "https://proxy.test"}, 200),
    ):
        assert server.request("/api/runs", headers=headers)[0] == status, headers
    assert f"0100007F:{server.port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()
    refusal(call(GESSO, "serve", "--port", server.port, status=2), "--port")


def test_requests_are_bounded(server):
    assert server.request("/api/plan", b" " * (3 << 20))[0] == 413
    assert server.request("/api/plan", b"[" * 100_000)[0] == 400
    assert server.request("/api/plan", b"{}", {"Content-Encoding": "gzip"})[0] == 415
    with (
        socket.create_connection(("127.0.0.1", server.port), timeout=5) as client,
        contextlib.suppress(ConnectionError),
    ):
        client.sendall(b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 20_000)
        assert client.recv(100).startswith(b"HTTP/1.1 400")
    assert server.request("/api/runs")[0] == 200


def test_http_as_browsers_and_curl_speak_it(project, server):
    def ask(method, target, body=None, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=10)) as connection:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, target, body, {"authorization": f"Bearer {server.token}"} | named)
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    _, headers, packed = ask("GET", "/main.js", Accept_Encoding="br, gzip")
    assert gzip.decompress(packed) == (ROOT / "share/web/main.js").read_bytes() == ask("GET", "/main.js")[2]
    for sent in (headers, ask("GET", "/", authorization="")[1]):
        assert (sent["X-Content-Type-Options"], sent["Connection"]) == ("nosniff", "close")
    assert ask("PUT", "/api/runs", b"")[0] == 404
    assert ask("POST", "/api/plan", iter([b"{}"]))[0] == 415

    large = os.urandom(3 << 20)
    assert ask("POST", "/api/upload?dataset=a+b&name=%C3%A9%2B%26.png", large, Expect="100-continue")[0] == 200
    assert (project.folder / "uploads/a b/é+&.png").read_bytes() == large

    project.train()
    target = "/api/run/file?run=run&name=exports/cat-000004.safetensors"
    whole = (project.run / "exports/cat-000004.safetensors").read_bytes()
    assert ask("GET", target)[::2] == (200, whole)
    for asked, part in (("70000-", whole[70000:]), ("5-9", whole[5:10]), ("-7", whole[-7:])):
        assert ask("GET", target, Range=f"bytes={asked}")[::2] == (206, part)
    assert ask("GET", target, Range=f"bytes={len(whole)}-")[0] == 416


def test_paths_stay_within_the_roots(project, server, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    shutil.copytree(project.photos, outside, dirs_exist_ok=True)
    (project.folder / "link").symlink_to(outside)
    project.train()
    (project.run / "exports/link.safetensors").symlink_to(outside / "coffee.txt")
    for path in (outside, "link", f"photos/../../{outside.name}"):
        assert server.request("/api/files", path=path)[0] == 403
        assert server.request("/api/thumbnail", path=f"{path}/coffee.png")[0] == 403
        assert server.request("/api/import", b"", path=f"{path}/coffee.txt")[0] == 403
        assert server.request("/api/run/file", run="run", name=f"../{path}/coffee.txt")[0] in (403, 404)
    assert server.request("/api/run/file", run="run", name="exports/link.safetensors")[0] == 403
    assert server.request("/api/run/file", run="run", name="../gesso.toml")[0] == 403
    for tables in (
        {"data": [{"path": outside}]},
        {"data": [{"path": "photos", "inputs": ["photos", outside]}]},
        {"data": [{"path": "photos", "inputs": "link"}]},
        {"data": [{"path": "photos", "rejected": outside}]},
        {"data": [{"path": "photos", "inpaint_masks": outside}]},
        {"adapter": {"helper": outside / "coffee.txt"}},
        {"sample": {"prompts": [{"prompt": "a", "images": [outside / "coffee.png"]}]}},
        {"sample": {"mask": outside / "coffee.png"}},
        {"data": [{"path": "photos", "captions": {"table": outside / "x.csv"}}]},
        {"model": {"path": "model", "flux1": {"vae": outside}}},
        {"output": {"dir": "link/run"}},
        {"output": {"name": f"../../{outside.name}/run"}},
        {"cache": {"dir": "link"}},
    ):
        assert server.request("/api/runs", settings(**tables))[0] == 403, tables
    assert server.request("/api/runs", settings() | {f'cache.dir = "{outside}"\n#': 1})[0] == 400
    (project.photos / "coffee.txt").unlink()
    (project.photos / "coffee.txt").symlink_to(outside / "coffee.txt")
    assert server.request("/api/dataset", settings())[0] == 403
    (project.folder / "coffee.txt").write_text("a heron inside")
    (outside / "coffee.txt").write_text("a heron outside")
    imported = server.request("/api/import", f'network_dim = 4\nsample_prompts = "{outside}/coffee.txt"'.encode())[1]
    assert "a heron inside" in str(imported["settings"]["sample"])  # found by its name, as on another machine
    assert "a heron outside" not in str(imported)
    for dataset, name, status in (
        ("a", "../../x.png", 403),
        ("../photos", "x.png", 403),
        ("a", "config.toml", 415),
        ("a", "x.png", 200),
    ):
        assert server.request("/api/upload", b"one", dataset=dataset, name=name)[0] == status
    assert server.request("/api/upload", b"two", dataset="a", name="x.png")[0] == 409
    assert sorted(file.name for file in outside.iterdir()) == sorted(file.name for file in project.photos.iterdir())


def test_the_plan_is_the_command_lines_and_a_name_is_only_a_path(project, server):
    name = 'my "photos"; touch ran $(touch ran) \'x'
    project.photos.rename(project.folder / name)
    chosen = settings(data=[{"path": name}], output={})
    saved = server.request("/api/config", chosen)[1]["path"]
    assert server.request("/api/plan", chosen)[1]["plan"]["lr"] == project.plan({}, saved)["lr"]
    assert server.request("/api/import", b"", path=saved)[1]["settings"]["data"] == [
        {"path": str(project.folder / name)}
    ]
    run = server.request("/api/runs", chosen)[1]["path"]
    assert wait_for(server, run, "finished")["exports"][-1]["file"] == f"exports/{name}-000004.safetensors"
    assert not any(project.folder.rglob("ran"))


def test_runs_wait_their_turn_and_outlive_the_server(project, server):
    first, second, third = (server.request("/api/runs", settings(steps=steps))[1]["path"] for steps in (10**6, 4, 4))
    assert [Path(run).name for run in (first, second, third)] == ["cat", "cat-2", "cat-3"]
    assert server.request("/api/run/stop", b"", run=third)[1]["state"] == "stopped"
    server.close()
    with contextlib.closing(Server(project.folder)) as again:
        wait_for(again, first, "running", wait_for(again, first, "running", 1)["step"] + 5)
        assert wait_for(again, second, "queued")["step"] == 0
        again.request("/api/run/stop", b"", run=first)
        wait_for(again, second, "finished")
        assert (Path(first) / f"checkpoints/step-{wait_for(again, first, 'stopped')['step']:06}").exists()
        assert not (Path(third) / "metrics.jsonl").exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_from_a_terminal_appears_and_a_kill_is_a_failure(project, server, ranks):
    with project.start({"train.steps": 10**6, "distributed.nproc": ranks}) as process:
        project.wait_for_step(process, 2)
        assert [(run["name"], run["state"]) for run in server.request("/api/runs")[1]["runs"]] == [("run", "running")]
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(children[0]) if children else process.pid, signal.SIGKILL)
    assert "killed" in wait_for(server, "run", "failed")["message"]


def test_success_needs_a_whole_export(project, server):
    project.train()
    found = wait_for(server, "run", "finished")
    assert found["curves"]["loss"] == [[line["step"], line["loss"]] for line in read_metrics(project.run)]
    export = project.run / "exports/cat-000004.safetensors"
    export.write_bytes(export.read_bytes()[:-10])
    assert "cat-000004.safetensors" in wait_for(server, "run", "failed")["message"]
    export.unlink()
    server.request("/api/run/resume", b"", run="run")
    wait_for(server, "run", "finished")

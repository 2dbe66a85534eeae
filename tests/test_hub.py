"""Hub ids, against a server on loopback that answers as the hub does."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support import MINIATURE, Project, column

COMMIT = "1234567890" * 4
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
ID = {"model.path": "acme/tiny"}


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "X-Repo-Commit": COMMIT} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.cut_at if len(body) > 100_000 else None])

    def do_GET(self):
        server, words = self.server, self.path.split("?")[0].split("/")
        folder = server.models.get("/".join(words[3:5] if words[1] == "api" else words[1:3]))
        if folder is None:
            return self.answer(404)
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.answer(401)
        if words[1] == "api":
            names = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
            return self.answer(200, json.dumps({"sha": COMMIT, "siblings": names}).encode())
        name = "/".join(words[5:])
        if not (folder / name).is_file():
            return self.answer(404)
        data, start = (folder / name).read_bytes(), int(self.headers.get("Range", "bytes=0-")[6:-1])
        if self.command == "GET":
            server.sent.append((name, start))
        return self.answer(206 if start else 200, data[start:], ETag=f'"{hashlib.sha256(data).hexdigest()}"')

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.sent, server.token, server.cut_at = {"acme/tiny": MINIATURE}, [], None, None
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_are_fetched_into_the_standard_cache(project, hub, monkeypatch):
    model = hub.models["acme/tiny"] = shutil.copytree(MINIATURE, project.folder / "published")
    for name in ("flux1-dev.safetensors", WEIGHTS.replace(".safe", ".fp16.safe"), "README.md"):
        (model / name).write_text("not needed")
    project.plan(ID)
    assert all(name.endswith(".json") for name, _ in hub.sent)
    expected = column(project.train({"output.dir": "local"}), "loss")
    assert column(project.train(ID), "loss") == expected
    assert len(hub.sent) == len(set(hub.sent))
    assert all((MINIATURE / name).exists() for name, _ in hub.sent)

    snapshot = Path(snapshot_download("acme/tiny", cache_dir=project.folder / "hf/hub", local_files_only=True))
    assert (snapshot / WEIGHTS).read_bytes() == (MINIATURE / WEIGHTS).read_bytes()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.models.clear()
    assert column(project.train(ID | {"output.dir": "offline"}), "loss") == expected


def test_a_broken_download_continues_where_it_stopped(project, hub):
    hub.cut_at = 1000
    project.refuses("Run the command again", settings=ID)
    [partial] = project.folder.glob("hf/**/*.incomplete")
    kept, hub.cut_at, hub.sent = partial.stat().st_size, None, []
    assert "Downloading" in project.gesso("train", settings=ID).stderr
    assert hub.sent[0][1] == kept > 0


def test_a_gated_model_says_how_to_get_access(project, hub, monkeypatch):
    hub.token = "made-up-token"
    project.refuses("accept its terms", "HF_TOKEN", settings=ID)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    project.train(ID)
    assert not any(hub.token.encode() in file.read_bytes() for file in project.folder.rglob("*") if file.is_file())


def test_an_unknown_or_uncached_model(project, hub, monkeypatch):
    project.refuses("acme/tiyn", "spelling", settings={"model.path": "acme/tiyn"})
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project.refuses("HF_HUB_OFFLINE", settings=ID)
    assert not hub.sent


def test_a_single_file_takes_its_tokenizers_from_the_hub(standin, tmp_path, hub):
    project = Project(tmp_path, standin("sdxl-base", "SINGLE_FILE"))
    hub.models["stabilityai/stable-diffusion-xl-base-1.0"] = project.model
    settings = {"model.path": project.single_file()[0], "train.steps": 1}
    assert project.train(settings)[0]["loss"] == project.train({"output.dir": "folder", "train.steps": 1})[0]["loss"]
    assert {name.split("/")[0] for name, _ in hub.sent} == {"tokenizer", "tokenizer_2"}


def test_shards_with_only_unread_encoder_layers_are_not_fetched(tmp_path, hub):
    from tools.standin.releases import write_standin

    model = hub.models["acme/tiny"] = write_standin(tmp_path / "model", "flux2-dev", shard_size="10KB")
    Project(tmp_path, model).train(ID | {"train.steps": 1, "model.max_tokens": 64})
    shards = json.loads((model / "text_encoder/model.safetensors.index.json").read_text())["weight_map"]
    unread = ("layers.30.", "vision_tower", "multi_modal", "lm_head", "model.norm")
    needed = {f"text_encoder/{shard}" for name, shard in shards.items() if not any(word in name for word in unread)}
    assert len(needed) < len(set(shards.values()))
    assert {name for name, _ in hub.sent if name.startswith("text_encoder/model-")} == needed

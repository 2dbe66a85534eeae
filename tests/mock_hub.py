"""A server on loopback that answers as the Hugging Face hub does, and fails as planned."""

import contextlib
import functools
import hashlib
import json
import subprocess
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "1234567890" * 4
LARGE = 100_000  # from this size a file is kept in LFS


@functools.cache
def tag_of(data):
    if len(data) >= LARGE:
        return hashlib.sha256(data).hexdigest()
    return (
        subprocess.run(["git", "hash-object", "--stdin"], input=data, capture_output=True, check=True)
        .stdout.decode()
        .strip()
    )


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", cut=None, halfway=None, **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "X-Repo-Commit": COMMIT} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        body = body[:cut]
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2])
            if halfway:
                halfway()
            self.wfile.write(body[len(body) // 2 :])

    def do_GET(self):
        server, words = self.server, self.path.split("?")[0].split("/")
        in_storage = words[1] == "storage"
        words = words[1:] if in_storage else words
        folder = server.models.get("/".join(words[3:5] if words[1] == "api" else words[1:3]))
        name = "listing" if words[1] == "api" else "/".join(words[5:])
        if folder is None or not (name == "listing" or (folder / name).is_file()):
            return self.answer(404)
        if server.token and not in_storage and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.answer(401)
        names = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
        data = (
            json.dumps({"sha": COMMIT, "siblings": names}).encode()
            if name == "listing"
            else (folder / name).read_bytes()
        )
        if len(data) >= LARGE and not in_storage:
            linked = {"X-Linked-Etag": f'"{tag_of(data)}"', "X-Linked-Size": len(data)}
            return self.answer(302, Location=f"http://localhost:{server.server_port}/storage{self.path}", **linked)
        return self.send_file(name, data, "0" * 64 if in_storage else tag_of(data))

    def send_file(self, name, data, tag):
        planned = self.server.faults[self.command, name]
        fault = dict(planned.pop(0)) if planned else {}
        if "status" in fault:
            return self.answer(**fault)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if self.command == "GET" and name != "listing":
            self.server.sent.append((name, start))
        start = 0 if fault.pop("ignores_range", False) else start
        return self.answer(206 if start else 200, fault.pop("damage", bytes)(data[start:]), ETag=f'"{tag}"', **fault)

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    def __init__(self, models):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.models, self.token = f"http://127.0.0.1:{self.server_port}", models, None
        self.sent, self.faults = [], defaultdict(list)

    def plan(self, method, name, *faults):
        """For the next such requests: a `status` with headers, a `cut`, some `damage`, or a call `halfway`."""
        self.faults[method, name] += faults


@contextlib.contextmanager
def serve(models):
    with Hub(models) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()

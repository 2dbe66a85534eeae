"""A server on loopback that answers as the Hugging Face hub does, and fails as planned."""

import base64
import contextlib
import functools
import hashlib
import json
import re
import subprocess
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "1234567890" * 4
LARGE = 100_000  # from this size a file is kept in LFS
PART = 300_000  # a larger one is uploaded in parts of this size
LFS_TYPE = "application/vnd.git-lfs+json"
SIGNATURE = "?signature=made-up-signature"


@functools.cache
def tag_of(data):
    if len(data) >= LARGE:
        return hashlib.sha256(data).hexdigest()
    return (
        subprocess.run(["git", "hash-object", "--stdin"], input=data, capture_output=True, check=True)
        .stdout.decode()
        .strip()
    )


@dataclass
class Repo:
    private: bool = True
    files: dict = field(default_factory=dict)
    commits: list = field(default_factory=list)  # the paths of each
    ignored: str = "$^"  # as by a .gitignore


class Writes:
    """The requests of an upload. Each method is named as in ROUTES, and `Hub.plan` takes that name with "PUSH"."""

    ID = r"([^/]+/[^/]+)"
    ROUTES = (
        ("create", "POST /api/repos/create"),
        ("info", f"GET /api/models/{ID}"),
        ("access", f"GET /api/models/{ID}/auth-check/write"),
        ("preupload", f"POST /api/models/{ID}/preupload/main"),
        ("batch", rf"POST /{ID}\.git/info/lfs/objects/batch"),
        ("put", r"PUT /bucket/(\w+)/(\d+)"),
        ("complete", r"POST /api/complete_multipart/(\w+)"),
        ("verify", rf"POST /{ID}\.git/info/lfs/objects/verify"),
        ("commit", f"POST /api/models/{ID}/commit/main"),
    )

    def reply(self, value, status=200):
        self.answer(status, json.dumps(value).encode(), **{"Content-Type": "application/json"})

    def route(self):
        line = f"{self.command} {self.path.split('?')[0]}"
        for name, pattern in self.ROUTES:
            if found := re.fullmatch(pattern, line):
                return name, found.groups()
        return None, ()

    def do_POST(self):
        server, (name, words), token = self.server, self.route(), self.headers["Authorization"]
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.asked.append((name, token))
        planned = server.faults["PUSH", name]
        fault = dict(planned.pop(0)) if planned else {}
        fault.pop("first", bool)()
        self.body = fault.pop("damage", bytes)(self.body)
        if fault:
            return self.answer(**fault) if "status" in fault else None  # anything else cuts the connection
        if name in ("put", "complete"):
            signed = self.path.endswith(SIGNATURE) and not token
            return getattr(self, name)(*words) if signed else self.answer(400)
        if not token or token.removeprefix("Bearer ") not in (server.token, server.read_token):
            return self.reply({"error": f"Invalid credentials in {token}"}, 401)
        if name != "create" and words[0] not in server.repos:
            return self.reply({"error": "Repository not found"}, 404)
        if name != "info" and token != f"Bearer {server.token}":
            return self.reply({"error": "You have read access but not the required permissions"}, 403)
        return getattr(self, name)(*words)

    do_PUT = do_POST

    def create(self):
        wanted = json.loads(self.body)
        repo = f"{wanted['organization']}/{wanted['name']}"
        if wanted["organization"] != "acme":
            return self.reply({"error": "You don't have the rights to create a model under that namespace"}, 403)
        status = 409 if repo in self.server.repos else 200
        self.server.repos.setdefault(repo, Repo(private=wanted.get("visibility") == "private"))
        return self.reply({"url": f"{self.server.url}/{repo}"}, status)

    def info(self, repo):
        self.reply({"id": repo, "private": self.server.repos[repo].private, "sha": COMMIT})

    def access(self, _):
        self.answer(200, b"OK")

    def preupload(self, repo):
        repo, modes = self.server.repos[repo], []
        for file in json.loads(self.body)["files"]:
            path = file["path"]
            assert len(base64.b64decode(file["sample"], validate=True)) == min(file["size"], 512)
            mode = {"path": path, "uploadMode": "lfs" if file["size"] >= LARGE else "regular"}
            known = {"oid": tag_of(repo.files[path])} if path in repo.files else {}
            modes.append(mode | known | {"shouldIgnore": bool(re.search(repo.ignored, path))})
        self.reply({"files": modes})

    def batch(self, repo):
        server, wanted = self.server, json.loads(self.body)
        assert self.headers["Accept"] == self.headers["Content-Type"] == LFS_TYPE
        assert (wanted["operation"], wanted["hash_algo"], wanted["ref"]) == ("upload", "sha256", {"name": "main"})
        assert {"basic", "multipart"} <= set(wanted["transfers"])
        for one in wanted["objects"]:
            if one["oid"] in server.stored:
                continue
            bucket = f"http://localhost:{server.server_port}/bucket/{one['oid']}"
            upload = {"href": f"{bucket}/0{SIGNATURE}"}
            if one["size"] > PART:
                parts = {str(n): f"{bucket}/{n}{SIGNATURE}" for n in range(-(-one["size"] // PART), 0, -1)}
                upload["href"] = f"{server.url}/api/complete_multipart/{one['oid']}{SIGNATURE}"
                upload["header"] = parts | {"chunk_size": str(PART)}
            verify = {"href": f"{server.verifies_at}/{repo}.git/info/lfs/objects/verify"}
            one["actions"] = {"upload": upload, "verify": verify}
        self.reply({"objects": wanted["objects"]})

    def put(self, oid, number):
        tag = f'"{hashlib.sha1(self.body).hexdigest()}"'
        if number == "0":
            self.server.stored[oid] = self.body
        self.server.parts[oid, int(number), tag] = self.body
        self.answer(200, ETag=tag)

    def complete(self, oid):
        parts = json.loads(self.body)["parts"]
        self.server.stored[oid] = b"".join(self.server.parts[oid, part["partNumber"], part["etag"]] for part in parts)
        self.reply({})

    def holds(self, one):
        data = self.server.stored.get(one["oid"], b"")
        return (hashlib.sha256(data).hexdigest(), len(data)) == (one["oid"], one["size"])

    def verify(self, _):
        one = json.loads(self.body)
        if self.holds(one):
            return self.reply({})
        self.server.stored.pop(one["oid"], None)
        return self.reply({"error": "The object does not match its hash"}, 422)

    def commit(self, repo):
        header, *lines = map(json.loads, self.body.splitlines())
        assert self.headers["Content-Type"] == "application/x-ndjson"
        assert header["key"] == "header"
        assert header["value"]["summary"]
        files = {}
        for line in lines:
            value = line["value"]
            if line["key"] == "lfsFile":
                assert value["algo"] == "sha256"
                assert self.holds(value)
                files[value["path"]] = self.server.stored[value["oid"]]
            else:
                assert (line["key"], value["encoding"]) == ("file", "base64")
                files[value["path"]] = base64.b64decode(value["content"], validate=True)
        self.server.repos[repo].files |= files
        self.server.repos[repo].commits.append(sorted(files))
        self.reply({"commitOid": COMMIT, "commitUrl": f"{self.server.url}/{repo}/commit/{COMMIT}"})


class Handler(Writes, BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", cut=None, halfway=None, **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "X-Repo-Commit": COMMIT} | headers).items():
            self.send_header(name, str(value))
        body = body[:cut]
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            if self.command == "HEAD":
                return
            self.wfile.write(body[: len(body) // 2])
            if halfway:
                halfway()
            self.wfile.write(body[len(body) // 2 :])

    def do_GET(self):
        if self.route()[0]:
            return self.do_POST()
        server, words = self.server, unquote(self.path.split("?")[0]).split("/")
        in_storage = words[1] == "storage"
        words = words[1:] if in_storage else words
        repo = "/".join(words[3:5] if words[1] == "api" else words[1:3])
        files = server.files_of(repo)
        name = "listing" if words[1] == "api" else "/".join(words[5:])
        if files is None or not (name == "listing" or name in files):
            return self.answer(404)
        if server.token and not in_storage and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.answer(401)
        names = [{"rfilename": file} for file in files]
        data = (
            json.dumps({"id": repo, "sha": COMMIT, "siblings": names}).encode() if name == "listing" else files[name]()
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
        self.repos, self.stored, self.parts, self.asked = {}, {}, {}, []
        self.read_token, self.verifies_at = None, self.url

    def files_of(self, repo):
        """What reads each file of a repository that was pushed to, or of a folder among the models."""
        if repo in self.repos:
            return {name: functools.partial(bytes, data) for name, data in self.repos[repo].files.items()}
        folder = self.models.get(repo)
        return folder and {
            str(file.relative_to(folder)): file.read_bytes for file in folder.rglob("*") if file.is_file()
        }

    def plan(self, method, name, *faults):
        """For the next such requests: a `status` with headers, a `cut`, some `damage`, or a call `halfway`.

        For "PUSH" there is a call `first` in place of the last.
        """
        self.faults[method, name] += faults


@contextlib.contextmanager
def serve(models):
    with Hub(models) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()

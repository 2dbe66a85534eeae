"""A server on loopback that answers as Weights & Biases does, as far as its own client needs for a run."""

import base64
import contextlib
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

KEY = "0123456789abcdef" * 2 + "01234567"
ENTITY = "someone"
HISTORY, SUMMARY = "wandb-history.jsonl", "wandb-summary.json"


@dataclass
class Run:
    variables: dict = field(default_factory=dict)  # of upsertBucket, the later ones winning
    streams: dict = field(default_factory=lambda: defaultdict(list))
    files: dict = field(default_factory=dict)
    announced: list = field(default_factory=list)
    exit_codes: list = field(default_factory=list)

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.variables["config"]).items()}

    @property
    def history(self):
        return [json.loads(line) for line in self.streams[HISTORY]]

    @property
    def summary(self):
        return json.loads(self.streams[SUMMARY][-1])


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_PUT(self):
        _, _, entity, project, name, file = map(unquote, self.path.split("/"))
        body = self.body()
        self.server.requests.append(("put", file, dict(self.headers)))
        if self.headers.get("X-Signed") != "yes":
            return self.reply({}, 403)
        self.server.runs[entity, project, name].files[file] = body
        return self.reply({})

    def do_POST(self):
        request = json.loads(self.body())
        stream = re.fullmatch("/files/([^/]+)/([^/]+)/([^/]+)/file_stream", self.path)
        kind = "stream" if stream else re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
        self.server.requests.append((kind, request, dict(self.headers)))
        if self.headers.get("Authorization") != "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode():
            return self.reply({"errors": [{"message": "user is not logged in"}]}, 401)
        planned = self.server.plan[kind].pop(0) if self.server.plan[kind] else None
        if planned == "hang":
            return self.server.closing.wait()
        if isinstance(planned, tuple):
            return self.reply(*planned)
        if stream:
            answer = self.stream(self.server.runs[tuple(map(unquote, stream.groups()))], request)
        else:
            answer = {"data": getattr(self, kind, lambda _: {})(request.get("variables") or {})}
        return self.reply({}, 502) if planned == "lose the answer" else self.reply(answer)

    def stream(self, run, request):
        for name, chunk in request.get("files", {}).items():
            lines = run.streams[name]
            assert chunk["offset"] <= len(lines), "a gap"
            lines[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]
        run.announced += request.get("uploaded", [])
        if request.get("complete"):
            run.exit_codes.append(request["exitcode"])
        return {"exitcode": None, "limits": {}}

    def Viewer(self, _):
        return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY, "teams": {"edges": []}}}

    def UpsertBucket(self, variables):
        place = variables.get("entity") or ENTITY, variables["project"], variables["name"]
        run = self.server.runs.setdefault(place, Run())
        run.variables |= {key: value for key, value in variables.items() if value is not None}
        project = {"id": "1", "name": place[1], "entity": {"id": "1", "name": place[0]}}
        bucket = {"id": "1", "name": place[2], "project": project, "historyLineCount": len(run.streams[HISTORY])}
        return {"upsertBucket": {"bucket": bucket | {"displayName": run.variables.get("displayName")}}}

    def RunResumeStatus(self, variables):
        run = self.server.runs.get((variables.get("entity") or ENTITY, variables["project"], variables["name"]))
        if run is None:
            return {"model": None}
        counts = {"historyLineCount": len(run.streams[HISTORY]), "logLineCount": 0, "eventsLineCount": 0}
        tails = {"historyTail": json.dumps(run.streams[HISTORY][-1:]), "eventsTail": "[]"}
        rest = {"summaryMetrics": (run.streams[SUMMARY] or ["{}"])[-1], "config": "{}", "wandbConfig": '{"t": {}}'}
        return {"model": {"bucket": {"id": "1", "name": variables["name"]} | counts | tails | rest}}

    def CreateRunFiles(self, variables):
        place = "/".join(quote(variables[key], safe="") for key in ("entity", "project", "run"))
        start = f"{self.server.url}/bucket/{place}/"
        files = [{"name": name, "uploadUrl": start + quote(name, safe="")} for name in variables["files"]]
        return {"createRunFiles": {"runID": "1", "uploadHeaders": ["X-Signed:yes"], "files": files}}


@contextlib.contextmanager
def serve():
    """`plan` has, by the kind of request, what the next ones get: "hang", "lose the answer", or a body and a status."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.env = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY, "no_proxy": "127.0.0.1"}
        server.env |= {"WANDB_ENTITY": "", "WANDB_MODE": ""}
        server.runs, server.requests, server.plan = {}, [], defaultdict(list)
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()

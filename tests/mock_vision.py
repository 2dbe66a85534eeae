"""A vision server on loopback, with the forms of request and reply that Ollama, llama.cpp and vLLM share."""

import base64
import contextlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image


def completion(content, finish_reason="stop", **more):
    message = {"role": "assistant", "content": content} | more
    return 200, {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
    }


def failure(status, message):
    return status, {"error": {"message": message, "type": "api_error", "param": None, "code": None}}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, value, headers=None):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, text in ({"Content-Length": str(len(body))} | (headers or {})).items():
                self.send_header(name, text)
            self.end_headers()
            self.wfile.write(body)

    def do_GET(self):
        self.server.headers.append(self.headers)
        if self.path != self.server.base + "/models":
            return self.answer(404, b"404 page not found")
        return self.answer(200, {"object": "list", "data": [{"id": "llava:7b", "object": "model"}]})

    def do_POST(self):
        self.server.headers.append(self.headers)
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != self.server.base + "/chat/completions":
            return self.answer(404, b"404 page not found")
        if request["model"] != "llava:7b":
            return self.answer(*failure(404, f'model "{request["model"]}" not found, try pulling it first'))
        assert (self.headers["Content-Type"], request["stream"]) == ("application/json", False)
        [message] = request["messages"]
        parts = {part["type"]: part[part["type"]] for part in message["content"]}
        kind, data = parts["image_url"]["url"].split(",")
        image = Image.open(io.BytesIO(base64.b64decode(data, validate=True)))
        assert (message["role"], kind) == ("user", f"data:{image.get_format_mimetype()};base64")
        self.server.asked.append((parts["text"], image))
        planned = self.server.plan.pop(0) if self.server.plan else completion(f"caption {len(self.server.asked)}")
        return self.answer(*(planned() if callable(planned) else planned))


class Vision(ThreadingHTTPServer):
    """`plan` has the next replies, or functions that give them. After those, the Nth image gets "caption N"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.base, self.plan, self.asked, self.headers = "/v1", [], [], []
        self.host = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

"""A Hub on loopback with the one model `owner/model`, to which a test can push at a chosen moment."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from safetensors.torch import save

FILE = "model.safetensors"


class FakeHub(ThreadingHTTPServer):
    """Answers huggingface_hub's requests for a revision, a listing and a range of a file."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # by commit
        self.main = None
        self.lists_commits = True
        self.before_listings = []  # weights, of which one is pushed before each listing

    def push(self, weight):
        self.main = f"{len(self.files):040x}"
        self.files[self.main] = save({"weight": weight})
        return self.main

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if file := re.fullmatch(rf"/owner/model/resolve/(\w+)/{FILE}", self.path):
            first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
            self._answer(206, hub.files[file[1]][first : last + 1])
            return

        kind, revision = re.match(r"/api/models/owner/model(?:/(tree|revision)/(\w+))?", self.path).groups()
        if kind == "tree" and hub.before_listings:
            hub.push(hub.before_listings.pop())
        commit = hub.main if revision in (None, "main") else revision
        if revision == commit and not hub.lists_commits:
            self._answer(404, b"")
        elif kind == "tree":
            entry = {"type": "file", "path": FILE, "size": len(hub.files[commit]), "oid": commit}
            self._answer(200, json.dumps([entry]).encode())
        else:
            self._answer(200, json.dumps({"id": "owner/model", "sha": commit}).encode())

    def _answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

"""As much of the Hugging Face Hub as an upload needs, on loopback. Weights travel by Git LFS."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

TOKEN = "hf_madeUpForTests0123"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.is_private, self.messages, self._large = {}, {}, [], {}

    def answer(self, path, body):
        if path.startswith("/large/"):
            self._large[path.removeprefix("/large/")] = body
            return 200, {}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{self.url}/large/{each['oid']}"}}
            return 200, {"objects": objects}
        repo, action = re.match(r"/api/models/([^/]+/[^/]+)/?(\w*)", path).groups()
        if action == "preupload":
            return 200, {"files": list(map(_upload_mode, json.loads(body)["files"]))}
        if action == "tree":
            files = self.files[repo]
            return 200, [{"type": "file", "path": p, "size": 1, "oid": "0"} for p in files]
        if action == "commit":
            return self._commit(repo, map(json.loads, body.splitlines()))
        return 200, {"id": repo, "private": self.is_private[repo]}

    def _create(self, asked):
        repo = f"{asked['organization'] or 'me'}/{asked['name']}"
        status = 409 if repo in self.files else 200
        self.files.setdefault(repo, {})
        self.is_private.setdefault(repo, asked.get("visibility") == "private")
        return status, {"url": f"{self.url}/{repo}"}

    def _commit(self, repo, lines):
        for line in lines:
            kind, value = line["key"], line["value"]
            if kind == "header":
                self.messages.append(value["summary"])
            elif kind == "deletedFile":
                del self.files[repo][value["path"]]
            elif kind == "lfsFile":
                self.files[repo][value["path"]] = self._large[value["oid"]]
            else:
                self.files[repo][value["path"]] = base64.b64decode(value["content"])
        return 200, {"commitUrl": f"{self.url}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40}


def _upload_mode(file):
    mode = "lfs" if file["path"].endswith(".safetensors") else "regular"
    return {"path": file["path"], "uploadMode": mode, "shouldIgnore": False}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = 401, {"error": "Invalid username or password."}
        if self.command == "PUT" or self.headers["Authorization"] == f"Bearer {TOKEN}":
            status, answer = self.server.answer(self.path.partition("?")[0], body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        """Keep test output readable."""


@contextmanager
def local_hub(monkeypatch):
    """Point `huggingface_hub`, which read its variables when it was imported, at a new hub."""
    with Hub() as hub, monkeypatch.context() as patch:
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setenv("HF_TOKEN", TOKEN)
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()

"""What tests of sandboxed code share: a mark for those that need bubblewrap, and a mock server."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

# In CI they run all the same, and fail with the sandbox's own advice.
needs_bubblewrap = pytest.mark.skipif(
    not shutil.which("bwrap") and not os.environ.get("CI"), reason="bubblewrap is not installed"
)
_REQUEST_KEYS = {"compile_timeout", "run_timeout", "memory_limit_MB", "code", "stdin", "language"}
_REQUEST_KEYS |= {"files", "fetch_files"}
# Like the real server's own isolation, this leaves code root, with a /proc of its processes.
_LOOSELY_ISOLATED = (
    *("bwrap", "--unshare-all", "--uid", "0", "--cap-add", "ALL", "--die-with-parent"),
    *("--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/mnt"),
    *("--chdir", "/mnt", "--as-pid-1", "sh", "-c"),
    'printf %s "$1" > main.py; ulimit -Sv "$2"; "$0" -S main.py; exit $?',
    sys.executable,
)


def processes_below(pid=None):
    return set(psutil.Process(pid).children(recursive=True))


class _RunCode(BaseHTTPRequestHandler):
    """`POST /run_code`, with the fields and statuses of SandboxFusion's server."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((request, self.headers.get("Authorization")))
        if self.server.scripted:
            status, body = self.server.scripted.pop(0)
        elif self.path != "/run_code":
            status, body = 404, {"detail": "Not Found"}
        elif request.keys() - _REQUEST_KEYS or request["language"] != "python":
            status, body = 422, {"detail": "invalid"}
        else:
            status, body = 200, _run(request)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def _run(request):
    command = [*_LOOSELY_ISOLATED, request["code"], str(request["memory_limit_MB"] * 1024)]
    stdin, seconds = request["stdin"].encode(), request["run_timeout"]
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=seconds, env={})
        result = {"status": "Finished", "return_code": done.returncode}
    except subprocess.TimeoutExpired as expired:
        done, result = expired, {"status": "TimeLimitExceeded", "return_code": None}
    result |= {name: (getattr(done, name) or b"").decode() for name in ("stdout", "stderr")}
    return {
        "status": "Success" if result["return_code"] == 0 else "Failed",
        "message": "",
        "compile_result": None,
        "run_result": result | {"execution_time": 0.01},
        "executor_pod_name": None,
        "files": {},
    }


@contextmanager
def fusion_server():
    """Yield it with its `url` and `requests`. Replies in `scripted` are sent before real ones."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _RunCode) as server:
        server.requests, server.scripted = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

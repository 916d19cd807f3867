"""A proxy before a real S3 server, which answers chosen requests as S3 does on a bad day."""

import http.client
import re
import threading
from collections import Counter
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

ERRORS = {
    "slow_down": (503, "SlowDown"),
    "internal_error": (500, "InternalError"),
    "too_many_requests": (429, "TooManyRequests"),
    "request_timeout": (400, "RequestTimeout"),
    "expired_token": (400, "ExpiredToken"),
    "unknown_key": (403, "InvalidAccessKeyId"),
    "access_denied": (403, "AccessDenied"),
    "error_in_200": (200, "InternalError"),  # only completing an upload is answered so
}
# The others: "empty_200" does nothing and says nothing; "cut_short" sends half of the real answer,
# and "lost_answer" none of it.


class FailingS3(ThreadingHTTPServer):
    """Requests pass with their Host header, so their signatures hold."""

    def __init__(self, blob_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(blob_url).netloc.rpartition("@")[2]
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.url = blob_url.replace(self.upstream, f"127.0.0.1:{self.server_port}")
        self.revoked = {}  # an access key, and the fault that answers it
        self.answered, self.signers = Counter(), []  # faults; each request's key and region
        self._planned, self._lock = [], threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def fail(self, fault, *operations, times=1):
        """Answer the next requests of these kinds, as `_operation` names them, with a fault."""
        with self._lock:
            self._planned += [(fault, operations)] * times

    def mend(self):
        with self._lock:
            self._planned.clear()

    def fault_for(self, operation, key):
        with self._lock:
            fault = self.revoked.get(key)
            due = [each for each in self._planned if operation in each[1]]
            if due and not fault:
                self._planned.remove(due[0])
                fault = due[0][0]
            self.answered.update([fault] if fault else [])
        return fault


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # A client was killed, or the real server is away: either way the connection just ends.
        with suppress(OSError, http.client.HTTPException):
            super().handle()

    def serve(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionError
        key, region = re.search(r"=([^/]+)/\d+/([^/]+)/", self.headers["Authorization"]).groups()
        self.server.signers.append((key, region))
        fault = self.server.fault_for(self._operation(), key)
        if fault in ERRORS:
            status, code = ERRORS[fault]
            text = f"<Error><Code>{code}</Code><Message>Planned.</Message></Error>"
            return self._answer(status, {}, f'<?xml version="1.0"?>\n  \n{text}'.encode())
        if fault == "empty_200":
            return self._answer(200, {}, b"")
        with closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as upstream:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, body, headers)
            answer = upstream.getresponse()
            content = answer.read()
        if fault == "lost_answer":
            raise ConnectionError
        headers = {k: v for k, v in answer.getheaders() if k != "Transfer-Encoding"}
        return self._answer(answer.status, headers, content, whole=fault != "cut_short")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def _operation(self):
        query = parse_qs(urlsplit(self.path).query, keep_blank_values=True)
        if "uploads" in query:
            return "start"
        if "uploadId" in query:
            return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[self.command]
        return "list" if "list-type" in query else self.command.lower()

    def _answer(self, status, headers, content, whole=True):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content if whole else content[: len(content) // 2])
        self.close_connection |= not whole

    def log_message(self, *_):
        pass

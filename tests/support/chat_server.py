"""An OpenAI-compatible server on loopback that replies as a test tells it to."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ScriptedChat(ThreadingHTTPServer):
    """`script` maps a request's body to a reply's text, or to (status, headers, raw body)."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.headers = None, [], []
        self.paths = []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def says(self, *replies):
        """Give these in turn, and then the last for ever."""
        self.script = lambda _: replies[min(len(self.requests), len(replies)) - 1]

    def settings(self, **changes):
        return {"base_url": self.url, "model": "a", "retry_delay": 0, "max_retries": 3} | changes

    @property
    def prompts(self):
        return [body["messages"][0]["content"] for body in self.requests]

    def handle_error(self, *_):
        """A client that has given up is part of some scripts."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.paths.append(self.path)
        self.server.headers.append(self.headers)
        reply = self.server.script(body)
        status, headers, text = (200, {}, chat_reply(reply)) if isinstance(reply, str) else reply
        self.send_response(status)
        for name, content in ({"Content-Type": "application/json"} | headers).items():
            self.send_header(name, content)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        """Keep test output readable."""


def chat_reply(text, ending="stop"):
    message = {"role": "assistant", "content": text}
    return json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": ending}]})


@contextmanager
def scripted_chat():
    with ScriptedChat() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()

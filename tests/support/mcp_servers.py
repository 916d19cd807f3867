"""MCP servers for tests: ours, and two published ones. Each helper gives an `mcpServers` entry."""

import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import uvicorn

from tests.support.servers import Server, free_port

ROOT = Path(__file__).parents[2]
CALCULATOR_FILE = ROOT / "examples" / "calculator" / "servers.json"
_INSTALLED = ROOT / ".tools" / "mcp"
_EVERYTHING = "everything/node_modules/@modelcontextprotocol/server-everything/dist/index.js"
# The server takes a port but no host, and would listen on every interface.
_ON_LOOPBACK = (
    "data:text/javascript,import net from 'node:net'; const listen = net.Server.prototype.listen;"
    "net.Server.prototype.listen = function (port, ...rest) {"
    "return listen.call(this, Number(port), '127.0.0.1', ...rest); };"
)
# Use these as `allow_tools`: another of its tools fetches from the network.
EVERYTHING_TOOLS = ["echo", "get-sum", "get-tiny-image", "get-structured-content"]


def server_file(folder, **entries):
    """Write an `mcpServers` file and return its path, for `sampler.mcp_servers`."""
    path = Path(folder) / "servers.json"
    path.write_text(json.dumps({"mcpServers": entries}))
    return str(path)


def wire_server(*args, **keys):
    script = Path(__file__).with_name("mcp_servers_wire.py")
    return {"command": "python", "args": ["-I", "-S", str(script), *args], **keys}


def time_server():
    """`mcp-server-time` over stdio, with the tools `get_current_time` and `convert_time`."""
    return {"command": _installed("time/bin/mcp-server-time"), "args": ["--local-timezone", "UTC"]}


def everything_over_stdio():
    return {"command": _node(), "args": [_installed(_EVERYTHING), "stdio"]}


@contextmanager
def everything_over_http(port=None):
    port = port or free_port()
    command = [_node(), "--import", _ON_LOOPBACK, _installed(_EVERYTHING), "streamableHttp"]
    with _listening(command, port, env={"PORT": str(port)}) as entry:
        yield entry


@contextmanager
def calculator_over_http(port=None):
    port = port or free_port()
    command = [sys.executable, str(CALCULATOR_FILE.with_name("server.py")), "--http", str(port)]
    with _listening(command, port) as entry:
        yield entry


@contextmanager
def serve_app(app):
    """Serve an ASGI app from a thread, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.01)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def _listening(command, port, **options):
    def ready():
        socket.create_connection(("127.0.0.1", port), timeout=2).close()

    with Server(command, ready, OSError, signal.SIGKILL, **options):
        hosts = {
            connection.laddr.ip
            for child in psutil.Process().children()
            if child.status() != psutil.STATUS_ZOMBIE and child.cmdline() == command
            for connection in child.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        assert hosts == {"127.0.0.1"}
        yield {"url": f"http://127.0.0.1:{port}/mcp"}


def _node():
    return (
        shutil.which("node", path=_INSTALLED / "node/bin") or shutil.which("node") or _lack("node")
    )


def _installed(path):
    return str(_INSTALLED / path) if (_INSTALLED / path).exists() else _lack(Path(path).parts[0])


def _lack(name):
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    stop(f"{name} is missing; scripts/install-mcp-servers installs it")

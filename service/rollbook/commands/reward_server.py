"""Score completions on demand over HTTP. Callers must send $ROLLBOOK_API_TOKEN if it is set."""

import argparse
import os
import socket
import sys

import uvicorn
from pydantic import SecretStr

from rollbook.commands.score import add_reward_arguments, scorer_from
from rollbook_core.errors import ConfigError
from rollbook_rewarder.server import MAX_BODY_BYTES, reward_app

_SHUTDOWN_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reward_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but a loopback address needs the token")
    add("--port", type=int, default=8100, help="0 takes a free one (default: %(default)s)")
    add("--max-body-bytes", type=int, default=MAX_BODY_BYTES, help="(default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    host, most = arguments.host, arguments.max_body_bytes
    if most < 1:
        raise ConfigError("--max-body-bytes must be at least 1.")
    token = SecretStr(os.environ.get("ROLLBOOK_API_TOKEN", "").strip())
    scorer = scorer_from(arguments)
    app = reward_app(scorer, host=host, token=token or None, max_body_bytes=most)
    with _listen(host, arguments.port) as listener, scorer:
        shown = f"[{host}]" if ":" in host else host
        print(f"Scoring at http://{shown}:{listener.getsockname()[1]}/score", file=sys.stderr)
        config = uvicorn.Config(
            app, log_level="warning", ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        uvicorn.Server(config).run([listener])
    return 0


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not 0 <= port <= 65535:
        raise ConfigError("--port must be from 0 to 65535.")
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    # Connections inherit it. Without it each reply waits 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

"""What the commands that serve HTTP share."""

import argparse
import os
import socket

import uvicorn
from fastapi import FastAPI
from pydantic import SecretStr

from rollbook_core.errors import ConfigError

_SHUTDOWN_SECONDS = 10


def add_listening_arguments(parser: argparse.ArgumentParser, port: int, body_bytes: int) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but a loopback address needs a token")
    add("--port", type=int, default=port, help="0 takes a free one (default: %(default)s)")
    add("--max-body-bytes", type=int, default=body_bytes, help="(default: %(default)s)")


def body_limit(arguments: argparse.Namespace) -> int:
    if arguments.max_body_bytes < 1:
        raise ConfigError("--max-body-bytes must be at least 1.")
    return int(arguments.max_body_bytes)


def token_in(variable: str) -> SecretStr | None:
    return SecretStr(os.environ.get(variable, "").strip()) or None


def listen(host: str, port: int) -> socket.socket:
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


def address(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def serve(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app, log_level="warning", ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
    )
    uvicorn.Server(config).run([listener])

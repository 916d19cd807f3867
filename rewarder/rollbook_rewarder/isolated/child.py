"""A reward process: answers its parent's messages one at a time, on its main thread."""

import importlib
import pickle
import socket
import sys
from contextlib import suppress
from typing import Any

from rollbook_core.errors import RollbookError


def describe(error: BaseException) -> str:
    if isinstance(error, RollbookError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def serve(descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    incoming = connection.makefile("rb")
    handlers: dict[int, Any] = {}
    reply: tuple[Any, str | None]
    while incoming.peek(1):
        key, module, payload = pickle.load(incoming)
        try:
            if module:
                handlers[key] = importlib.import_module(module).Handler(**payload)
            reply = handlers[key].facts if module else handlers[key](payload), None
        except (Exception, SystemExit) as error:  # noqa: BLE001 - reported to the parent
            reply = None, describe(error)
        data = pickle.dumps(reply)
        connection.sendall(len(data).to_bytes(8) + data)


if __name__ == "__main__":
    with suppress(ConnectionError):  # the rewarder was killed
        serve(int(sys.argv[1]))

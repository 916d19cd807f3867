"""A reward process: answers its parent's messages one at a time, on its main thread."""

import fcntl
import importlib
import os
import pickle
import socket
import sys
from contextlib import suppress
from typing import Any, Protocol

from rollbook_core.errors import RollbookError
from rollbook_core.redaction import adopt_secrets, hidden_in_output
from rollbook_rewarder.isolated.protocol import SIZE_BYTES, Load, Reply, Result
from rollbook_rewarder.isolated.signature import FunctionInfo

LOADED_VARIABLE = "ROLLBOOK_REWARD_FUNCTION"
_HIGH_DESCRIPTOR = 200


class RewardHandler(Protocol):
    """The `Handler` class of a module in this package. It is made once, and serves many calls."""

    info: FunctionInfo | None = None
    needs_restart: bool = False

    def __call__(self, calls: list[Any]) -> list[list[Result]]:
        """Return each call's results. What a call is, the handler's own signature says."""


def describe_error(error: BaseException) -> str:
    if isinstance(error, RollbookError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def duplicate_high(descriptor: int) -> int:
    """Duplicate a descriptor to a number that a user's code is unlikely to write to or close."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)


def serve(descriptor: int) -> None:
    connection = socket.socket(fileno=duplicate_high(descriptor))
    os.close(descriptor)
    # A forked copy must neither answer for this process nor hide its death from the parent.
    os.register_at_fork(after_in_child=lambda: _disconnect(connection.fileno()))
    pid = os.getpid()
    incoming = connection.makefile("rb")
    adopt_secrets(pickle.load(incoming))
    handlers: dict[int, RewardHandler] = {}
    while incoming.peek(1):
        ticket, message = pickle.load(incoming)
        key = message.handler_id
        try:
            if isinstance(message, Load):
                module = importlib.import_module(f"{__package__}.{message.module}")
                handlers[key] = module.Handler(**message.arguments)
                reply = Reply(info=handlers[key].info)
            else:
                reply = Reply(results=handlers[key](message.calls))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - reported to the parent
            reply = Reply(error=describe_error(error))
        if os.getpid() != pid:
            os._exit(0)
        if key in handlers and handlers[key].needs_restart:
            reply = reply._replace(needs_restart=True)
        data = pickle.dumps(reply)
        connection.sendall(ticket + len(data).to_bytes(SIZE_BYTES) + data)


def _disconnect(descriptor: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)


if __name__ == "__main__":
    with suppress(ConnectionError), hidden_in_output():  # the rewarder was killed
        serve(int(sys.argv[1]))
elif __name__ == "__mp_main__" and LOADED_VARIABLE in os.environ:
    # A process that the function spawns finds its target by the private name of the user's file.
    importlib.import_module(f"{__package__}.source").import_plugin(os.environ[LOADED_VARIABLE])

"""A reward process: answers its parent's messages one at a time, on its main thread."""

import fcntl
import importlib
import os
import pickle
import socket
import sys
from contextlib import suppress
from typing import Any

from rollbook_core.errors import RollbookError
from rollbook_core.redaction import adopt_secrets, hidden_in_output

LOADED_VARIABLE = "ROLLBOOK_REWARD_FUNCTION"
EDITED = (
    "its files have changed since scoring began, so its scores would carry the wrong version. "
    "Run the same command again: a run then resumes, and scores everything with the new ones."
)
NOT_TOGETHER = "its calls change the standard streams or the folder, so they cannot overlap"
_HIGH_DESCRIPTOR = 200


def describe(error: BaseException) -> str:
    if isinstance(error, RollbookError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def out_of_the_way(descriptor: int) -> int:
    """Duplicate a descriptor to a number that a user's code is unlikely to write to or close."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)


def serve(descriptor: int) -> None:
    connection = socket.socket(fileno=out_of_the_way(descriptor))
    os.close(descriptor)
    # A forked copy must neither answer for this process nor hide its death from the parent.
    os.register_at_fork(after_in_child=lambda: _disconnect(connection.fileno()))
    incoming, pid = connection.makefile("rb"), os.getpid()
    adopt_secrets(pickle.load(incoming))
    handlers: dict[int, Any] = {}
    reply: tuple[Any, str | None]
    while incoming.peek(1):
        ticket, (key, module, payload) = pickle.load(incoming)
        try:
            if module:
                handlers[key] = importlib.import_module(module).Handler(**payload)
            reply = handlers[key].facts if module else handlers[key](payload), None
        except (Exception, SystemExit) as error:  # noqa: BLE001 - reported to the parent
            reply = None, describe(error)
        if os.getpid() != pid:
            os._exit(0)
        data = pickle.dumps((*reply, getattr(handlers.get(key), "is_spent", False)))
        connection.sendall(ticket + len(data).to_bytes(8) + data)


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

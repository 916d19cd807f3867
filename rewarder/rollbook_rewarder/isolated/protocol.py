"""What the rewarder and a reward process say to each other, as pickles over a socket.

The parent first sends the secrets that the child must hide in its output. Then it sends one `Load`
or `Batch` at a time, each with a random ticket. The child answers with that ticket, the size of its
`Reply` and the reply, so that bytes which a user's code wrote to the socket are never unpickled.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rollbook_rewarder.isolated.signature import FunctionInfo

TICKET_BYTES = 8
SIZE_BYTES = 8

# Errors that the parent acts on.
FILES_CHANGED = (
    "its files have changed since scoring began, so its scores would carry the wrong version. "
    "Run the same command again: a run then resumes, and scores everything with the new ones."
)
CANNOT_OVERLAP = "its calls change the standard streams or the folder, so they cannot overlap"


Value = float | list[float | None] | None  # a score, one for each turn, or "not applicable"


class LoggedResult(NamedTuple):
    """A completion's score, with what the function logged about it."""

    score: Value
    logged: dict[str, object]


Result = Value | str | LoggedResult  # text is an error


class Load(NamedTuple):
    """Make the `Handler` of a module in `child`, and keep it under this id."""

    handler_id: int
    module: str
    arguments: dict[str, object]


class Batch(NamedTuple):
    """Have a loaded handler run these calls."""

    handler_id: int
    calls: list[object]


class FunctionCall(NamedTuple):
    """One call of a user's function."""

    arguments: dict[str, object]
    group_size: int | None  # if it scores a whole group


class Reply(NamedTuple):
    info: FunctionInfo | None = None  # after a `Load` of a user's function
    results: Sequence[list[Result]] = ()  # after a `Batch`: for each call, one for each completion
    error: str | None = None
    needs_restart: bool = False  # the process is unfit for another call

"""Errors whose message is the whole story. The CLI prints them without a traceback."""

import difflib
from collections.abc import Iterable

from rollbook_core.redaction import hide

# Between the message of an error in a user's function and its frames.
TRACEBACK = "\n\nTraceback (most recent call last):\n"


class RollbookError(Exception):
    """Something the user can fix, said in one message, which holds no secret."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(hide(each) if isinstance(each, str) else each for each in args))


class ConfigError(RollbookError, ValueError):
    """A config file, override or argument is wrong."""


class DataError(RollbookError, ValueError):
    """A task file is missing or holds a bad row."""


class GrammarError(DataError):
    """A grammar cannot be compiled, or is too complex to follow."""


class ModelError(RollbookError):
    """A model cannot be found or loaded."""


class StoreError(RollbookError):
    """The database or the blob store cannot be used."""


class LeaseLostError(StoreError):
    """Another worker has taken this one's place, so its write was refused."""


class NoRunError(StoreError):
    """The store does not hold what was asked for, or not yet."""


class UnreachableError(StoreError):
    """The database or the blob store does not answer, but may again."""


class BadBlobError(StoreError):
    """A stored file is missing or corrupt."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class AgreementError(RollbookError):
    """The sampler holds other weights than the learner, or gives tokens other log-probs."""


class RunError(RollbookError):
    """The run cannot go on."""


class NotFoundError(RollbookError):
    """A request names a task or an episode that the run does not have."""


class ConflictError(RollbookError):
    """A request does not fit the state of its run, task or episode."""


class GoneError(RollbookError):
    """The episode, or its whole run, is over."""


class QueueFullError(RollbookError):
    """Too many tasks are waiting already."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    lines = hide(str(error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__

"""What every format hands on: rows, each with its place, and the bad ones as values."""

from collections.abc import Iterator
from json import JSONDecodeError
from typing import Any

from rollbook_core.errors import DataError
from rollbook_core.parsing import MAX_DEPTH, DuplicateKeyError, TooDeepError

MAX_ROW_CHARS = 16 * 2**20


class BadRowError(Exception):
    """One row cannot be used. Rows are counted by `reason`, so it holds nothing of the row."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason, self.detail = reason, detail

    def at(self, where: str) -> DataError:
        return DataError(f"{where}: {str(self).rstrip('.')}{'' if str(self)[-1] == '?' else '.'}")


class ColumnError(BadRowError):
    """A column would change the task but cannot be used. Its name may also be a coincidence."""

    def __init__(self, column: str, problem: str, cause: str) -> None:
        self.problem, self._cause = problem, cause.rstrip(".")
        advice = f"set data.columns.metadata to [{column}]"
        super().__init__(f"`{column}` {problem}", self._detail(advice))

    def with_advice(self, advice: str) -> BadRowError:
        return BadRowError(self.reason, self._detail(advice))

    def _detail(self, advice: str) -> str:
        return f"{self._cause}. If the column is only for rewards, {advice}"


class DeclaredMedia(dict[str, Any]):
    """The `bytes` and `path` of what its file declares to be an image, audio or the like."""

    kind = "image"


class ClassName(str):
    """A class label's name, which still sorts by its number."""

    number = 0


Fields = dict[str, Any]
# A bad row is yielded, because raising it would end the stream for those who skip it.
Rows = Iterator[tuple[str, Fields | BadRowError]]


def too_long() -> BadRowError:
    return BadRowError(f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters")


def json_constant(name: str) -> str | None:
    """NaN is how pandas spells a missing value. Infinity stays text, which can be stored."""
    return None if name == "NaN" else name


def bad_json(error: ValueError) -> BadRowError:
    """Put an error of `load_json` in a row's terms."""
    if isinstance(error, DuplicateKeyError):
        return BadRowError("a key occurs twice", f"`{error.key}`")
    if isinstance(error, TooDeepError):
        return BadRowError(f"the row is nested deeper than the limit of {MAX_DEPTH} levels")
    if not isinstance(error, JSONDecodeError):
        return BadRowError("not valid JSON", "a number has too many digits")
    if error.msg == "Extra data":
        return BadRowError("not valid JSON", f"more follows the row, at column {error.colno}")
    return BadRowError("not valid JSON", f"{error.msg.removesuffix(' at')} at column {error.colno}")


def fold(name: str) -> str:
    """Return the spelling under which `Final Answer`, `final-answer` and `finalAnswer` are one."""
    return "".join(filter(str.isalnum, name.casefold()))


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."

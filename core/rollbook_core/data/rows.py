"""What every format hands on: rows, each with its place, and the bad ones as values."""

from collections.abc import Iterator
from typing import Any

from rollbook_core.errors import DataError

MAX_ROW_CHARS = 16 * 2**20
MAX_DEPTH = 64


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
        way_out = f"set data.columns.metadata to [{column}]"
        super().__init__(f"`{column}` {problem}", self._detail(way_out))

    def with_way_out(self, way_out: str) -> BadRowError:
        return BadRowError(self.reason, self._detail(way_out))

    def _detail(self, way_out: str) -> str:
        return f"{self._cause}. If the column is only for rewards, {way_out}"


class Declared(dict[str, Any]):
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


def too_deep() -> BadRowError:
    return BadRowError(f"the row is nested deeper than the limit of {MAX_DEPTH} levels")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for group in members for item in group if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def fold(name: str) -> str:
    """Return the spelling under which `Final Answer`, `final-answer` and `finalAnswer` are one."""
    return "".join(filter(str.isalnum, name.casefold()))


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."

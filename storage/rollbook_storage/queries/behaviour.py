"""A behaviour: what a rollout shows if it has a text, matches a pattern or meets a condition.

Texts and patterns are matched here and not in the database, so that they mean the same on both. The
engine is Arrow's RE2, whose time is at most the text's length times the pattern's size.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rollbook_core.errors import DataError
from rollbook_storage.db.columns import storable
from rollbook_storage.queries.conditions import TimeLimit
from rollbook_storage.queries.text import Phrase

_MAX_PATTERN_SIZE = 5000
_CHARACTERS_AT_ONCE = 1 << 17  # between two looks at the time
_PATTERN_PARTS = re.compile(
    r"\\Q(?P<quoted>.*?)(?:\\E|\Z)|\\[pPx]\{\w*\}|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]"
    r"|\{(?P<least>\d{1,9})(?:,(?P<most>\d{0,9}))?\}|.",
    re.DOTALL,
)


@dataclass(frozen=True)
class Behaviour:
    """A rollout shows it if all the parts that are given hold."""

    text: str | None = None  # in any reply, whatever its case and its white space
    pattern: str | None = None  # a regular expression, found in any reply
    where: str | None = None  # an SQL condition on the `trajectories` view

    def __post_init__(self) -> None:
        if all(part is None for part in vars(self).values()):
            raise DataError("Say what to look for: a text, a pattern or an SQL condition (where).")
        if self.text is not None and not self.text.strip():
            raise DataError("text is blank. To look for white space, give a pattern.")
        for name in ("pattern", "where"):
            if getattr(self, name) == "":
                raise DataError(f"{name} is empty.")
        if self.pattern is not None:
            _check(storable(self.pattern))

    @property
    def patterns(self) -> list[str]:
        """The text and the pattern, as RE2 takes them."""
        found = []
        if self.text is not None:
            found.append(Phrase(self.text).regex.pattern)
        if self.pattern is not None:
            found.append(storable(self.pattern))
        return found


def matching(pattern: str, texts: Sequence[str], limit: TimeLimit) -> Iterator[int]:
    """Yield the indices of the texts in which the pattern is found."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    column = pa.array(texts, pa.large_string())
    slices = np.cumsum(pc.binary_length(column).to_numpy()) // _CHARACTERS_AT_ONCE
    starts = [0, *(np.flatnonzero(np.diff(slices)) + 1).tolist()]
    for start, end in zip(starts, [*starts[1:], len(texts)], strict=True):
        limit.check()
        found = pc.match_substring_regex(column[start:end], pattern)
        yield from (start + index for index in pc.indices_nonzero(found).to_pylist())


def split_at_match(pattern: str, text: str) -> tuple[str, str, str] | None:
    """Return what is before the first match, the match, and what is after it."""
    import pyarrow.compute as pc

    # No stored text has a NUL.
    marked = pc.replace_substring_regex(text, rf"\A((?s:.*?))({pattern})", "\\1\0\\2\0").as_py()
    parts = marked.split("\0")
    return (parts[0], parts[1], parts[2]) if len(parts) == 3 else None


def _check(pattern: str) -> None:
    import pyarrow as pa
    import pyarrow.compute as pc

    if _size(pattern) > _MAX_PATTERN_SIZE:
        raise DataError(
            f"pattern: with its repeats written out it has over {_MAX_PATTERN_SIZE} parts, and "
            "would be too slow. Use smaller counts, or * and +."
        )
    if any(part[0] == r"\C" for part in _PATTERN_PARTS.finditer(pattern)):
        raise DataError(r"pattern: \C may match half of a character. Use a full stop.")
    try:
        pc.match_substring_regex("", pattern)
        split_at_match(pattern, "")
    except pa.ArrowInvalid as error:
        why = str(error).removeprefix("Invalid regular expression: ")
        raise DataError(
            f"pattern: {why}. Patterns are RE2's, which has no look-around or back-references."
        ) from None


def _size(pattern: str) -> int:
    """Count a pattern's parts, with each `{n,m}` written out."""
    sizes, last = [0], 0  # of each open bracket, and of what a count would repeat
    for part in _PATTERN_PARTS.finditer(pattern):
        if part["least"]:
            count = max(1, int(part["most"] or part["least"]))
            sizes[-1] += last * (count - 1)
            last *= count
        elif part[0] == "(":
            sizes.append(0)
        else:
            closes = part[0] == ")" and len(sizes) > 1
            last = sizes.pop() if closes else len(part["quoted"] or "x")
            sizes[-1] += last
    return sum(sizes)

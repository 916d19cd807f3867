"""Finding text as a person reads it: in any case, and with any run of white space for another.

What counts as a letter or a space differs between SQLite, Postgres and each of its locales. So a
phrase becomes a regular expression that spells out every character that it accepts. Python and
both databases read that alike, and nothing has to be stored for it.
"""

import json
import re
from functools import cache

from sqlalchemy import ColumnElement

from rollbook_core.parsing import load_json
from rollbook_storage.db.columns import Expression, storable

_UNITS = re.compile(r"\s+|ss|.", re.IGNORECASE | re.DOTALL)
_SHARP_S = re.compile("ss|ß", re.IGNORECASE)
_CASED_END = 0x1F000  # no later character has a case, or is a space


class Phrase:
    """Literal text to look for. `regex` finds it in Python, and `found_in` in the database."""

    def __init__(self, text: str) -> None:
        units = _UNITS.findall(storable(text))
        # One space will do at the start, and a run there would take quadratic time to rule out.
        self.regex = re.compile(
            "".join(
                _any_case(unit) if not unit.isspace() else _any_space() + ("+" if place else "")
                for place, unit in enumerate(units)
            )
        )

    def found_in(self, column: Expression) -> ColumnElement[bool]:
        """Match a column of plain text. A prompt may be JSON: see `prompt_messages`."""
        # SQLite would call into Python for every NULL too.
        return column.is_not(None) & column.regexp_match(self.regex.pattern)


def prompt_messages(stored: str) -> list[tuple[str, str]]:
    """Return the roles and texts in a task's `prompt` column. Plain text has the role `prompt`."""
    try:
        messages = load_json(stored) if stored.startswith("[{") else []
        found = [(str(each["role"]), _written(each)) for each in messages]
    except (ValueError, KeyError, TypeError):
        found = []
    return found or [("prompt", stored)]


def _written(message: dict[str, object]) -> str:
    """As the viewer shows a message: its content, and then its tool calls."""
    parts = [part for part in (message.get("content"), message.get("tool_calls")) if part]
    texts = [
        part
        if isinstance(part, str)
        else json.dumps(part, ensure_ascii=False, separators=(",", ":"))
        for part in parts
    ]
    return storable("\n".join(texts))


def _any_case(unit: str) -> str:
    if _SHARP_S.fullmatch(unit):
        return f"(?:{_any_case('s') * 2}|ß|ẞ)"
    return _one_of(re.findall(re.escape(unit), _cased(), re.IGNORECASE) or [unit])


@cache
def _any_space() -> str:
    return _one_of([each for each in map(chr, range(_CASED_END)) if each.isspace()])


@cache
def _cased() -> str:
    return "".join(each for each in map(chr, range(_CASED_END)) if each.lower() != each.upper())


def _one_of(characters: list[str]) -> str:
    """Not a [class], which a database in the encoding SQL_ASCII would read byte by byte."""
    escaped = [each if each.isspace() else re.escape(each) for each in characters]
    return escaped[0] if len(escaped) == 1 else f"(?:{'|'.join(escaped)})"

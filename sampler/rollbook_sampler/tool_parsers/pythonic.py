"""Pythonic: a list of Python calls, `[add(a=1), now()]`."""

import re
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from rollbook_core.errors import DataError
from rollbook_sampler.tool_parsers.brackets import PYTHON, end_of_bracket
from rollbook_sampler.tool_parsers.call import Call, checked_call, malformed_call
from rollbook_sampler.tool_parsers.format import CallFormat, Schema
from rollbook_sampler.tool_parsers.limits import MAX_CHARACTERS, Allowance, MalformedError
from rollbook_sampler.tool_parsers.literals import NAME, read_keywords
from rollbook_sampler.tool_parsers.signatures import signature

# Prose has `[f(x)]` too. It is a call if it is alone on its lines, or if its first argument is a
# keyword, a string or absent.
_LIST = re.compile(
    rf"""(?<![A-Za-z0-9_]) \[ (?=\s*+ {NAME} \( \s*+ (?:{NAME}\s*+=(?!=) | ["')]))
    | (?P<doubtful> ^[ \t]*+ \[ (?=\s*+ {NAME} \( (?!\s*+ (?:{NAME}\s*+=(?!=) | ["')]))) )""",
    re.X | re.M,
)
_CALL = re.compile(rf"\s*+({NAME})\s*+(?=\()")
_AFTER_CALL = re.compile(r"\s*+(?:(?P<last>,?\s*+\])|,)")
_LINK_OR_COMPREHENSION = re.compile(r"\]\(|\s++for\s")
_ALONE = re.compile(r"\s*+(?:,|\Z|\][ \t\r]*+$)", re.M)
_SHAPE = "Calls must be written as [tool_name(argument=value), ...]."


class Pythonic(CallFormat):
    def _read(self, text: str) -> Iterator[Call]:
        allowance, end = Allowance(MAX_CHARACTERS), 0
        while found := _LIST.search(text, end):
            end = yield from _read_list(text, found, allowance)

    def _write(self, calls: Sequence[Call]) -> str:
        for name in (name for call in calls for name in (call.name, *call.arguments)):
            if not re.fullmatch(NAME, name):
                raise DataError(f"{name!r} cannot be a name in a pythonic call.")
        return f"[{', '.join(map(self._write_call, calls))}]"

    def _write_call(self, call: Call) -> str:
        arguments = (f"{name}={self._literal(value)}" for name, value in call.arguments.items())
        return f"{call.name}({', '.join(arguments)})"

    def _literal(self, value: Any) -> str:
        if isinstance(value, dict):
            pairs = (f"{self._literal(key)}: {self._literal(each)}" for key, each in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, list):
            return f"[{', '.join(map(self._literal, value))}]"
        return self._json(value) if isinstance(value, str) else repr(value)

    def _describe(self, function: Schema) -> str:
        return signature(function)


def _read_list(text: str, found: re.Match[str], allowance: Allowance) -> Generator[Call, None, int]:
    """Yield the calls of the list that `found` opens, and return where reading stopped."""
    position = found.end()
    while call := _CALL.match(text, position):
        try:
            end = end_of_bracket(text, call.end(), PYTHON)
        except MalformedError as error:
            yield malformed_call(error, call[1])
            return len(text)
        if position == found.end() and _is_prose(text, end, doubtful=bool(found["doubtful"])):
            return end
        if not (after := _AFTER_CALL.match(text, end)):
            yield malformed_call(_SHAPE, call[1])
            return end
        yield _read_call(call[1], text[call.end() : end], allowance)
        position = after.end()
        if after["last"]:
            return position
    yield malformed_call(_SHAPE)
    return position


def _is_prose(text: str, end: int, *, doubtful: bool) -> bool:
    """Judge by what follows the list's first call."""
    if _LINK_OR_COMPREHENSION.match(text, end):
        return True
    return doubtful and not _ALONE.match(text, end)


def _read_call(name: str, source: str, allowance: Allowance) -> Call:
    if not allowance.covers(source):
        return malformed_call(f"The calls are longer than {MAX_CHARACTERS} characters.", name)
    try:
        return checked_call(name, read_keywords(source))
    except MalformedError as error:
        return malformed_call(error, name)

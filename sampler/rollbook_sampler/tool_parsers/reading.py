"""What the formats share for reading calls out of a reply.

A call sits amid prose, and may be cut short or be far too long. So a format first finds where the
call's bracket closes, in one pass that also bounds its size and depth. Only that text goes to a
parser.
"""

import json
import re
from contextlib import suppress

from rollbook_core.parsing import load_json
from rollbook_sampler.tool_parsers.base import (
    MAX_CALLS,
    MAX_CHARACTERS,
    MAX_DEPTH,
    Call,
    MalformedError,
    checked_call,
    malformed_call,
)

# The closing quote is optional, or each unclosed string would be scanned again from the next quote.
_STRING = r""" "(?:[^"\\]++|\\.)*+"? | '(?:[^'\\]++|\\.)*+'? """
_LONG_STRING = " | ".join(
    rf"{quote}{{3}} (?:[^{quote}\\]++|\\.|{quote}(?!{quote}{{2}}))*+ (?:{quote}{{3}})?"
    for quote in "\"'"
)
JSON_COMMENT = r"//[^\n]*+ | /\*(?:[^*]++|\*(?!/))*+(?:\*/)?"
PYTHON_TEXT = rf"{_LONG_STRING} | {_STRING} | \#[^\n]*+"

# Group 1 opens a bracket and group 2 closes one. Strings and comments are matched to be skipped.
JSON = re.compile(rf"([\[{{]) | ([\]}}]) | {_STRING} | {JSON_COMMENT}", re.X | re.S)
PYTHON = re.compile(rf"([\[{{(]) | ([\]}})]) | {PYTHON_TEXT}", re.X | re.S)


class CharacterBudget:
    """The characters that one reply may still pass to a slow parser."""

    def __init__(self, characters: int) -> None:
        self._left = characters

    def spend(self, text: str) -> bool:
        """Count the text and return True, or return False if it does not fit."""
        if len(text) > self._left:
            return False
        self._left -= len(text)
        return True


def pieces_after(marker: str, text: str) -> list[str]:
    """Return what follows each marker, up to one more than a reply may have calls."""
    return text.split(marker, MAX_CALLS + 2)[1:]


def end_of_bracket(text: str, start: int, language: re.Pattern[str] = JSON) -> int:
    """Return the position after the bracket that closes the one at `start`."""
    depth = 0
    for token in language.finditer(text, start, start + MAX_CHARACTERS):
        if token.lastindex:
            depth += 1 if token.lastindex == 1 else -1
            if depth == 0:
                return token.end()
            if depth > MAX_DEPTH:
                raise MalformedError(f"The call is nested more than {MAX_DEPTH} deep.")
    if len(text) - start > MAX_CHARACTERS:
        raise MalformedError(f"The call is longer than {MAX_CHARACTERS} characters.")
    raise MalformedError("The call has a bracket or a quote that is never closed.")


def decode(text: str, json5_budget: CharacterBudget | None = None) -> object:
    """Decode text whose size and depth `end_of_bracket` has checked. With a budget, JSON5 too."""
    try:
        return load_json(text, allow_duplicate_keys=True)
    except json.JSONDecodeError as error:
        why = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError:
        why = "a number is too long"
    if json5_budget and json5_budget.spend(text):
        import json5

        with suppress(ValueError, RecursionError):
            return json5.loads(text, strict=False)
    raise MalformedError(f"The call is not valid JSON: {why}.")


def call_from_object(value: object, key: str = "arguments") -> Call:
    """Read `{"name": ..., key: ...}`."""
    if not isinstance(value, dict):
        return malformed_call(f'A call must be a JSON object with "name" and "{key}".')
    name, call_id = value.get("name"), value.get("id")
    if key not in value and value.keys() - {"name", "id", "type"}:
        return malformed_call(f'The arguments must be under "{key}".', name, call_id)
    return call_with(name, value.get(key), call_id)


def call_with(name: object, arguments: object, call_id: object = None) -> Call:
    """Make a call from arguments that are an object, JSON text of one, or absent."""
    try:
        if isinstance(arguments, str) and (arguments := arguments.strip()).startswith("{"):
            end_of_bracket(arguments, 0)
            arguments = decode(arguments)
    except MalformedError as error:
        return malformed_call(error, name, call_id)
    if arguments in (None, ""):
        arguments = {}
    if not isinstance(arguments, dict):
        return malformed_call("The arguments must be a JSON object.", name, call_id)
    return checked_call(name, arguments, call_id)

"""Calls and arguments that are written as JSON."""

import json
from contextlib import suppress
from typing import Any

from rollbook_sampler.tool_parsers.brackets import end_of_bracket
from rollbook_sampler.tool_parsers.call import Call, checked_call, malformed_call
from rollbook_sampler.tool_parsers.limits import Allowance, MalformedError

_DECODER = json.JSONDecoder(strict=False)  # models write real line breaks in strings


def decode(text: str, json5_allowance: Allowance | None = None) -> Any:
    """Decode text whose size and depth `end_of_bracket` has checked."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        why = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError:
        why = "a number is too long"
    if json5_allowance and json5_allowance.covers(text):
        import json5

        with suppress(ValueError, RecursionError):
            return json5.loads(text, strict=False)
    raise MalformedError(f"The call is not valid JSON: {why}.")


def call_from_object(value: Any, key: str = "arguments") -> Call:
    """Read `{"name": ..., key: ...}`."""
    if not isinstance(value, dict):
        return malformed_call(f'A call must be a JSON object with "name" and "{key}".')
    name, call_id = value.get("name"), value.get("id")
    if key not in value and value.keys() - {"name", "id", "type"}:
        return malformed_call(f'The arguments must be under "{key}".', name, call_id)
    return call_with(name, value.get(key), call_id)


def call_with(name: Any, arguments: Any, call_id: Any = None) -> Call:
    """Make a call from arguments that are an object, JSON text of one, or absent."""
    try:
        if isinstance(arguments, str) and (arguments := arguments.strip()).startswith("{"):
            end_of_bracket(arguments, 0)
            arguments = decode(arguments)
    except MalformedError as error:
        return malformed_call(error, name, call_id)
    if not isinstance(arguments, dict) and arguments not in (None, ""):
        return malformed_call("The arguments must be a JSON object.", name, call_id)
    return checked_call(name, arguments or {}, call_id)

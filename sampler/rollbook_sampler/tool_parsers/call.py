"""A tool call, and the checks that every format's calls pass."""

import json
from dataclasses import dataclass
from typing import Any

from rollbook_sampler.tool_parsers.limits import MAX_NAME_CHARACTERS, MalformedError


@dataclass(frozen=True)
class Call:
    id: str | None  # None unless the reply gives one
    name: str
    arguments: dict[str, Any]
    error: str | None = None  # why it cannot be run, written for the model


def checked_call(name: Any, arguments: dict[str, Any], call_id: Any = None) -> Call:
    """Return a call that can be stored and sent as strict JSON, or else a malformed one."""
    if not _label(name):
        return malformed_call("The call needs the name of a tool.", call_id=call_id)
    try:
        # Through JSON and back, which also joins escaped surrogate pairs.
        arguments = json.loads(json.dumps(arguments, allow_nan=False))
        json.dumps(arguments, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return malformed_call("The arguments hold text that is not valid Unicode.", name, call_id)
    except ValueError:
        return malformed_call("The arguments hold NaN or too large a number.", name, call_id)
    return Call(_label(call_id), _label(name) or "", arguments)


def malformed_call(why: str | MalformedError, name: Any = None, call_id: Any = None) -> Call:
    return Call(_label(call_id), _label(name) or "", {}, str(why))


def _label(value: Any) -> str | None:
    text = value.strip() if isinstance(value, str) else ""
    return text if 0 < len(text) <= MAX_NAME_CHARACTERS and text.isprintable() else None

"""Reading numbers and lists that a table, or a careless writer, has turned into text."""

import ast
import json
import math
import re
from typing import Any

from rollbook_core.data.rows import BadRowError, bad_json, brief, json_constant
from rollbook_core.parsing import DuplicateKeyError, load_json

_LONGEST_LITERAL = 2**20
_TOKEN = re.compile(r"[a-z0-9]+|\S")
_SWITCHES = dict.fromkeys(("true", "yes", "1", "1.0"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "0", "0.0"), False)


def structured(value: object) -> Any:
    """Return the list or object that text spells; else `value`.

    Cells come in two notations, which no one parser reads exactly: JSON, and the Python literals
    that pandas writes, such as `['a', None]`.
    """
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    try:
        parsed = load_json(text, parse_constant=json_constant)
    except json.JSONDecodeError:
        parsed = _python_literal(text)
    except DuplicateKeyError as error:
        raise bad_json(error) from None
    except ValueError:
        return value
    return parsed if isinstance(parsed, dict | list) else value


def _python_literal(text: str) -> object:
    """Return the value in JSON's types, or None if the text is no such literal."""
    if len(text) > _LONGEST_LITERAL:
        return None
    try:
        return load_json(json.dumps(ast.literal_eval(text)), parse_constant=json_constant)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def as_float(value: Any) -> float | None:
    try:
        parsed = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return parsed if math.isfinite(parsed) else None


def truth(value: object) -> bool | None:
    """Read a switch as JSON, a table or a spreadsheet writes it. None if it is no switch."""
    return (
        _SWITCHES.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None
    )


def contains(whole: str, part: str) -> bool:
    """Return whether a text says `part` already, in whole words, whatever its spacing and case."""
    whole, part = (" ".join(_TOKEN.findall(text.casefold())) for text in (whole, part))
    return not part or f" {part} " in f" {whole} "


def number(value: object, name: str) -> float:
    if (parsed := as_float(value)) is None:
        hint = ". Write it as 1234.5" if isinstance(value, str) and "," in value else ""
        raise BadRowError(f"`{name}` is not a number", brief(value) + hint)
    return parsed


def numbers(value: object, count: int, name: str) -> list[float]:
    items = structured(value)
    if not isinstance(items, list) or len(items) != count:
        raise BadRowError(f"`{name}` is not a list of {count} numbers", brief(value))
    return [number(item, name) for item in items]


def function_names(value: object) -> list[str]:
    names = structured(value)
    if isinstance(names, str):
        names = re.split(r"[,;]", names)
    if not isinstance(names, list) or not all(isinstance(n, str) and n.strip() for n in names):
        raise BadRowError("`score_funcs` is not a name or a list of names", brief(value))
    return [name.strip() for name in names]


def fill(template: str, question: str, *, ends_in_list: bool = False) -> str:
    """Put a question in a template. Not str.format: templates hold `\\boxed{}` and JSON."""
    named = re.search(r"\{(?:query|question)\}", template)
    slot = named or re.search(r"(?<!\\boxed)\{\}", template)
    if slot is None:
        return f"{template}\n\n{question}"
    rest = template[slot.end() :]
    if ends_in_list and rest.strip() and not rest.startswith("\n"):
        rest = f"\n\n{rest.lstrip()}"  # or it would read as a part of the last choice
    return template[: slot.start()] + question + rest

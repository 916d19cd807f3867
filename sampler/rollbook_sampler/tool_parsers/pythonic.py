"""Pythonic: a list of Python calls, `[add(a=1), now()]`.

The format has no marker, so the first task is to tell a call from prose that looks like one. The
arguments are then read as literals from Python's syntax tree, and nothing is evaluated. Tools are
described as Python signatures, which a small model reads more easily than JSON schemas.

LFM2 and Olmo 3 write the same calls between markers.
"""

import ast
import json
import re
import threading
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence

from rollbook_core.errors import DataError
from rollbook_sampler.tool_parsers.base import (
    MAX_CHARACTERS,
    Call,
    CallFormat,
    MalformedError,
    Schema,
    Tools,
    checked_call,
    malformed_call,
)
from rollbook_sampler.tool_parsers.reading import (
    PYTHON,
    PYTHON_TEXT,
    CharacterBudget,
    end_of_bracket,
    pieces_after,
)

# Tools and their arguments have names that Python refuses, such as `get-sum` and `from`.
_NAME = r"[\w$@][\w$@.:/-]*+"
_KEYWORD = re.compile(
    rf"{PYTHON_TEXT} | (?<![^\s(,])(?P<name>{_NAME})\s*+=(?!=) | (?P<template>\b[fF][rR]?['\"])",
    re.X | re.S,
)
_SHORT_STRING = re.compile(r"""(["'])(?!\1\1)""")
_LINE_BREAK = re.compile(r"\\.|[\n\r]", re.S)  # an escape is matched to be skipped
_JSON_WORDS = {"true": True, "false": False, "null": None}
_NOT_LITERAL = "Each argument must be a literal: a quoted string, number, list, dict or boolean."
_WARNING_FILTERS = threading.Lock()  # they are global, and `catch_warnings` swaps them

# Prose has `[f(x)]` too. It is a call if it is alone on its lines, or if its first argument is a
# keyword, a string or absent.
_LIST = re.compile(
    rf"""(?<![A-Za-z0-9_]) \[ (?=\s*+ {_NAME} \( \s*+ (?:{_NAME}\s*+=(?!=) | ["')]))
    | (?P<doubtful> ^[ \t]*+ \[ (?=\s*+ {_NAME} \( (?!\s*+ (?:{_NAME}\s*+=(?!=) | ["')]))) )""",
    re.X | re.M,
)
_CALL = re.compile(rf"\s*+({_NAME})\s*+(?=\()")
_AFTER_CALL = re.compile(r"\s*+(?:(?P<last>,?\s*+\])|,)")
_LINK_OR_COMPREHENSION = re.compile(r"\]\(|\s++for\s")
_ALONE = re.compile(r"\s*+(?:,|\Z|\][ \t\r]*+$)", re.M)
_SHAPE = "Calls must be written as [tool_name(argument=value), ...]."


_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "array": "list",
    "object": "dict",
    "null": "None",
}


class Pythonic(CallFormat):
    argument_separator, has_python_words = ", ", True

    @property
    def openers(self) -> tuple[str, ...]:
        return self.markers or ("[",)

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        budget, end = CharacterBudget(MAX_CHARACTERS), 0
        while found := _LIST.search(text, end):
            end = yield from _read_list(text, found, budget)

    def write(self, calls: Sequence[Call]) -> str:
        return f"[{', '.join(map(self._write_call, calls))}]"

    def _write_call(self, call: Call) -> str:
        for name in (call.name, *call.arguments):
            if not re.fullmatch(_NAME, name):
                raise DataError(f"{name!r} cannot be a name in a pythonic call.")
        return f"{call.name}({self.write_arguments(call.arguments)})"

    def write_arguments(self, arguments: Mapping[str, object]) -> str:
        return ", ".join(f"{name}={self._write_value(value)}" for name, value in arguments.items())

    def _write_value(self, value: object) -> str:
        if isinstance(value, dict):
            pairs = (
                f"{self._write_value(key)}: {self._write_value(each)}"
                for key, each in value.items()
            )
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, list):
            return f"[{', '.join(map(self._write_value, value))}]"
        return self.to_json(value) if isinstance(value, str) else repr(value)

    def describe(self, function: Schema) -> str:
        return _signature(function)


class _MarkedPythonic(Pythonic):
    """Whatever stands between the two markers is meant as calls."""

    _first, _separator, _last = "", "\n", ""

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        budget = CharacterBudget(MAX_CHARACTERS)
        for piece in pieces_after(self.markers[0], text):
            block, closed, _ = piece.partition(self.markers[1])
            try:
                if not closed:
                    raise MalformedError("The call is never closed.")
                yield from self._read_block(block, budget)
            except MalformedError as error:
                yield malformed_call(error)

    def _read_block(self, block: str, budget: CharacterBudget) -> Iterator[Call]:
        block = block.strip().removeprefix("[").removesuffix("]").rstrip(", \n")
        position = 0
        while call := _CALL.match(block, position):
            end = end_of_bracket(block, call.end(), PYTHON)
            yield _read_call(call[1], block[call.end() : end], budget)
            if end == len(block):
                return
            position = end + 1 if block[end] == "," else end
        raise MalformedError(f"Calls must be written as {self.example}")

    def write(self, calls: Sequence[Call]) -> str:
        written = self._separator.join(map(self._write_call, calls))
        return f"{self.markers[0]}{self._first}{written}{self._last}{self.markers[1]}"


class Lfm2(_MarkedPythonic):
    markers = ("<|tool_call_start|>", "<|tool_call_end|>")
    _first, _separator, _last = "[", ", ", "]"


class Olmo3(_MarkedPythonic):
    markers = ("<function_calls>", "</function_calls>")


def read_literal(source: str) -> object:
    """Read one Python literal, or raise MalformedError."""
    call = f"(a={source})"
    if end_of_bracket(call, 0, PYTHON) < len(call) or len(arguments := _read_keywords(call)) > 1:
        raise MalformedError(_NOT_LITERAL)
    return arguments["a"]


def _read_list(
    text: str, found: re.Match[str], budget: CharacterBudget
) -> Generator[Call, None, int]:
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
        yield _read_call(call[1], text[call.end() : end], budget)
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


def _read_call(name: str, source: str, budget: CharacterBudget) -> Call:
    if not budget.spend(source):
        return malformed_call(f"The calls are longer than {MAX_CHARACTERS} characters.", name)
    try:
        return checked_call(name, _read_keywords(source))
    except MalformedError as error:
        return malformed_call(error, name)


def _read_keywords(source: str) -> dict[str, object]:
    """Read `(a=1, b="x")`, whose size and depth `end_of_bracket` has checked."""
    names: list[str] = []

    def rename(token: re.Match[str]) -> str:
        if token["template"]:  # the one construct that `ast` parses in quadratic time
            raise MalformedError(_NOT_LITERAL)
        if _SHORT_STRING.match(token[0]):  # LFM2.5's templates leave line breaks in these
            return _LINE_BREAK.sub(_escaped, token[0])
        if not token["name"]:
            return token[0]
        names.append(token["name"])
        return "_="

    call = _parse("f" + _KEYWORD.sub(rename, source))
    if not isinstance(call, ast.Call) or call.args or any(k.arg != "_" for k in call.keywords):
        raise MalformedError("Each argument must be written as name=value.")
    values = [_value(keyword.value) for keyword in call.keywords]
    if len(set(names)) != len(values):
        raise MalformedError("An argument is given twice.")
    return dict(zip(names, values, strict=False))


def _escaped(found: re.Match[str]) -> str:
    return {"\n": r"\n", "\r": r"\r"}.get(found[0], found[0])


def _parse(source: str) -> ast.expr:
    try:
        with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):  # such as for "\d"
            return ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two: long chains
        raise MalformedError("The arguments are not valid Python. Write name=value.") from None


def _value(node: ast.expr | None) -> object:
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.Name(id=word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, ast.Constant(int() | float() as number)):
            return -number if isinstance(sign, ast.USub) else +number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {_key(key): _value(each) for key, each in zip(keys, values, strict=True)}
    raise MalformedError(_NOT_LITERAL)


def _key(node: ast.expr | None) -> object:
    if isinstance(key := _value(node), list | dict):
        raise MalformedError("The keys of a dict must be strings.")
    return key


def _signature(function: Schema) -> str:
    parameters = function.get("parameters") or {}
    required = parameters.get("required") or ()
    properties = {
        name: schema if isinstance(schema, dict) else {}  # `true` is a schema too
        for name, schema in (parameters.get("properties") or {}).items()
    }
    arguments = (_argument(name, schema, name in required) for name, schema in properties.items())
    notes = [function.get("description") or ""]
    notes += [f"({n}: {s['description']})" for n, s in properties.items() if s.get("description")]
    about = " ".join(" ".join(notes).split())
    return f"{function['name']}({', '.join(arguments)})" + (f": {about}" if about else "")


def _argument(name: str, schema: Schema, required: bool) -> str:
    text = f"{name}: {kind}" if (kind := _type(schema)) else name
    if required:
        return text
    return f"{text} = {_literal(schema['default']) if 'default' in schema else '...'}"


def _type(schema: object) -> str:
    """Return a JSON schema as a Python type, or "" if it names none."""
    if not isinstance(schema, dict):
        return ""
    if choices := schema.get("enum"):
        return " | ".join(map(_literal, choices))
    kind = schema.get("type")
    if isinstance(kind, list):
        return " | ".join(_type(schema | {"type": each}) for each in kind)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(_type(each) or "Any" for each in options)
    if kind == "array" and (items := _type(schema.get("items"))):
        return f"list[{items}]"
    if fields := schema.get("properties"):
        pairs = (f"{_literal(name)}: {_type(each) or 'Any'}" for name, each in fields.items())
        return f"{{{', '.join(pairs)}}}"
    return _TYPES.get(str(kind), "")


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

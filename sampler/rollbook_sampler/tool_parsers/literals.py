"""Reading Python keyword arguments as data. Nothing is evaluated."""

import ast
import re
import threading
import warnings
from typing import Any

from rollbook_sampler.tool_parsers.brackets import PYTHON_TEXT
from rollbook_sampler.tool_parsers.limits import MalformedError

# Tools and their arguments have names that Python refuses, such as `get-sum` and `from`.
NAME = r"[\w$@][\w$@.:/-]*+"
_KEYWORD = re.compile(
    rf"{PYTHON_TEXT} | (?<![^\s(,])(?P<name>{NAME})\s*+=(?!=) | (?P<template>\b[fF][rR]?['\"])",
    re.X | re.S,
)
_JSON_WORDS = {"true": True, "false": False, "null": None}
_NOT_LITERAL = "Each argument must be a literal: a quoted string, number, list, dict or boolean."
_WARNING_FILTERS = threading.Lock()  # they are global, and `catch_warnings` swaps them


def read_keywords(source: str) -> dict[str, Any]:
    """Read `(a=1, b="x")`, whose size and depth `end_of_bracket` has checked."""
    names: list[str] = []

    def rename(token: re.Match[str]) -> str:
        if token["template"]:  # the one construct that `ast` parses in quadratic time
            raise MalformedError(_NOT_LITERAL)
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


def _parse(source: str) -> ast.expr:
    try:
        with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):  # such as for "\d"
            return ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two: long chains
        raise MalformedError("The arguments are not valid Python. Write name=value.") from None


def _value(node: ast.expr | None) -> Any:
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


def _key(node: ast.expr | None) -> Any:
    if isinstance(key := _value(node), list | dict):
        raise MalformedError("The keys of a dict must be strings.")
    return key

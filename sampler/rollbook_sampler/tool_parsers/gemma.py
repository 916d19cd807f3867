"""Gemma 4: `call:name{key:value}`, which is JSON with bare keys and a token for a quote."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from rollbook_sampler.tool_parsers.base import (
    MAX_CHARACTERS,
    Call,
    CallFormat,
    Tools,
    malformed_call,
)
from rollbook_sampler.tool_parsers.reading import call_with, pieces_after

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_NAME = re.compile(r"\s*+call:([^\s{]++)\s*+(?=\{)")
# A string in JSON's own quotes is matched so that it is left as it is.
_NOT_JSON = re.compile(
    r""" <\|"\|> (?P<string> (?:[^<]++|<(?!\|"\|>))*+ ) <\|"\|>
    | "(?:[^"\\]++|\\.)*+"?
    | (?<=[{,]) (?P<key> [^{}\[\],:"<]++ ) (?=:)
    | (?P<none> None )""",
    re.X | re.S,
)


class Gemma4(CallFormat):
    markers = (_OPEN, _CLOSE, _QUOTE)
    argument_separator, has_bare_strings = ",", True

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        for piece in pieces_after(_OPEN, text):
            body, closed, _ = piece.partition(_CLOSE)
            if not (name := _NAME.match(body)):
                yield malformed_call(f"A call must be written as {self.example}")
            elif not closed:
                yield malformed_call("The call is never closed.", name[1])
            elif len(body) > MAX_CHARACTERS:
                why = f"The call is longer than {MAX_CHARACTERS} characters."
                yield malformed_call(why, name[1])
            else:
                yield call_with(name[1], _NOT_JSON.sub(_as_json, body[name.end() :]))

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"{_OPEN}call:{c.name}{self._value(c.arguments)}{_CLOSE}" for c in calls)

    def write_arguments(self, arguments: Mapping[str, object]) -> str:
        return ",".join(f"{self._key(key)}:{self._value(each)}" for key, each in arguments.items())

    def _value(self, value: object) -> str:
        if isinstance(value, dict):
            return f"{{{self.write_arguments(value)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self._value, value))}]"
        return _QUOTE + self.bare(value) + _QUOTE if isinstance(value, str) else json.dumps(value)

    def _key(self, key: str) -> str:
        return key if re.fullmatch(r"[\w.-]+", key) else self._value(key)


def _as_json(found: re.Match[str]) -> str:
    if found["string"] is not None:
        return json.dumps(found["string"], ensure_ascii=False)
    if found["key"]:
        return json.dumps(found["key"].strip(), ensure_ascii=False)
    return "null" if found["none"] else found[0]

"""The grammar of a call to one tool, in any format.

The format writes a call with stand-ins for the name, a key and a value, and the grammar is that
text with the stand-ins replaced. So a format needs no grammar of its own.
"""

import json
from collections.abc import Iterable, Iterator

from rollbook_core.errors import GrammarError
from rollbook_core.models.grammar import GrammarWriter
from rollbook_core.models.json_schemas import alternatives, enforceable, standalone
from rollbook_sampler.tool_parsers.base import Call, CallFormat, Schema

_NAME, _KEY, _STRING, _NUMBER = "StandInName", "StandInKey", "StandInString", 987654321
_BREAK = "StandInBreak"
_FEW_VALUES: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}
_STRING_LIMITS = ("minLength", "maxLength", "pattern", "format")
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""


class CallGrammar:
    def __init__(self, calls: CallFormat, writer: GrammarWriter, function: Schema) -> None:
        """`function` describes the tool, in OpenAI's layout."""
        self._calls, self._writer, self._name = calls, writer, function["name"]
        self._parameters = enforceable(function.get("parameters") or {})

    def expression(self, *, beside_json: bool = False) -> str:
        """`beside_json` leaves out any spelling that begins like an answer in JSON."""
        calls, writer, stand_in = self._calls, self._writer, {_KEY: _NUMBER}
        shapes = alternatives(self._parameters, self._parameters)
        arguments = writer.any_of(map(self._arguments, shapes))
        spellings = calls.spellings(Call(None, _NAME, dict(stand_in)))
        parts = (each.partition(calls.write_arguments(stand_in)) for each in spellings)
        return writer.any_of(
            f"{self._filled(head, _NAME, self._name)} {arguments} {self._markup(tail)}"
            for head, _, tail in parts
            if not (beside_json and head.startswith("{"))
        )

    def _arguments(self, shape: Schema) -> str:
        """They come in the schema's order, and any that is not required may be left out."""
        calls, writer, required = self._calls, self._writer, shape.get("required", [])
        listed = shape.get("properties", {})
        properties = listed | {key: True for key in required if key not in listed}
        self._check_names(properties)
        if calls.argument_separator is None:
            # A tool takes no argument that it does not list, unless it says so.
            others = shape.get("additionalProperties", False)
            closed = {"type": "object", "properties": properties, "additionalProperties": others}
            return writer.json(standalone({**shape, **closed}, self._parameters))
        # The arguments from here on: if none has come before them, and if one has.
        as_first = as_later = writer.text("")
        separator = self._markup(calls.argument_separator)
        for key, schema in reversed(properties.items()):
            kinds = alternatives(schema, self._parameters)
            argument = writer.any_of(each for kind in kinds for each in self._values_of(key, kind))
            first, later = f"{argument} {as_later}", f"{separator} {argument} {as_later}"
            if key not in required:
                first, later = f"{first} | {as_first}", f"{later} | {as_later}"
            as_first, as_later = writer.rule(first), writer.rule(later)
        return as_first

    def _check_names(self, keys: Iterable[str]) -> None:
        call = Call(None, self._name, dict.fromkeys(keys, 0))
        read = self._calls.parse(self._calls.write([call]))
        if [(each.name, each.arguments) for each in read] != [(call.name, call.arguments)]:
            raise GrammarError(f"the model's format cannot spell the names of tool {self._name}")

    def _values_of(self, key: str, schema: Schema) -> Iterator[str]:
        """Yield an expression for the key with each kind of value that a plain schema allows."""
        kind = schema.get("type")
        if values := _values(schema):
            yield from (self._constant(key, value) for value in values)
            if self._calls.has_python_words:
                head, tail = self._around(key, _NUMBER)
                for word in (each for each in values if each is None or isinstance(each, bool)):
                    yield f'{head} ("{word}" | "{json.dumps(word)}") {self._markup(tail)}'
        elif self._calls.has_bare_strings and kind in ("string", None):
            head, tail = self._around(key, _STRING)
            lengths = schema.get("minLength", 0), schema.get("maxLength")
            yield f"{head} {self._writer.text_until(tail, self._calls.reserved, *lengths)}"
        else:
            head, tail = self._around(key, _NUMBER)
            value = self._writer.json(standalone({**schema}, self._parameters))
            is_any_string = kind == "string" and schema.keys().isdisjoint(_STRING_LIMITS)
            if self._calls.has_python_words and is_any_string:
                value = f"({value} | {_SINGLE_QUOTED})"
            yield f"{head} {value} {self._markup(tail)}"

    def _constant(self, key: str, value: object) -> str:
        if isinstance(value, str) and self._calls.has_bare_strings:
            head, tail = self._around(key, _STRING)
            return f"{head} {self._writer.text(self._calls.bare(value))} {self._markup(tail)}"
        before, _, after = self._calls.write_arguments({_KEY: value}).partition(_KEY)
        # Where strings are in JSON there is no markup, and the value must stay text.
        rest = self._markup if self._calls.has_bare_strings else self._writer.text
        return f"{self._markup(before)} {self._writer.text(key)} {rest(after)}"

    def _around(self, key: str, stand_in: object) -> tuple[str, str]:
        """Return the expression up to a value, and the markup after it."""
        head, _, tail = self._calls.write_arguments({_KEY: stand_in}).partition(str(stand_in))
        return self._filled(head, _KEY, key), tail

    def _filled(self, markup: str, stand_in: str, text: str) -> str:
        return f" {self._writer.text(text)} ".join(map(self._markup, markup.split(stand_in)))

    def _markup(self, markup: str) -> str:
        for tag in self._calls.loose_tags:
            markup = markup.replace(tag, _BREAK + tag)
        return ' "\\n"? '.join(map(self._writer.markup, markup.split(_BREAK)))


def _values(schema: Schema) -> list[object]:
    """Return all that a schema allows, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    return list(schema.get("enum") or _FEW_VALUES.get(schema.get("type", ""), ()))

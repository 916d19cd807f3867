"""The grammar of a call to one tool, in any format.

The format writes a call with stand-ins for the name, a key and a value, and the grammar is that
text with the stand-ins replaced. So a format needs no grammar of its own.
"""

import json
from collections.abc import Iterator, Mapping

from rollbook_core.models.grammar import GrammarError, GrammarWriter
from rollbook_sampler.tool_parsers.base import MAX_DEPTH, Call, CallFormat, Schema

_NAME, _KEY, _STRING, _NUMBER = "StandInName", "StandInKey", "StandInString", 987654321
_BREAK = "StandInBreak"
_FEW_VALUES: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}

_STRING_LIMITS = ("minLength", "maxLength", "pattern", "format")
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""


class CallGrammar:
    def __init__(self, calls: CallFormat, writer: GrammarWriter, function: Schema) -> None:
        """`function` describes the tool, in OpenAI's layout."""
        self._calls, self._writer, self._name = calls, writer, function["name"]
        parameters = {"properties": {}, **(function.get("parameters") or {}), "type": "object"}
        # A tool takes no argument that it does not list, unless it says so.
        self._parameters: Schema = {"additionalProperties": False} | parameters

    def expression(self, *, beside_json: bool = False) -> str:
        """`beside_json` leaves out any spelling that begins like an answer in JSON."""
        calls, writer, stand_in = self._calls, self._writer, {_KEY: _NUMBER}
        self._check_names()
        if calls.argument_separator is None:
            arguments = writer.json(self._parameters)
        else:
            arguments = self._arguments(self._markup(calls.argument_separator))
        spellings = calls.spellings(Call(None, _NAME, dict(stand_in)))
        parts = (each.partition(calls.write_arguments(stand_in)) for each in spellings)
        return writer.any_of(
            f"{self._filled(head, _NAME, self._name)} {arguments} {self._markup(tail)}"
            for head, _, tail in parts
            if not (beside_json and head.startswith("{"))
        )

    def _check_names(self) -> None:
        call = Call(None, self._name, dict.fromkeys(self._parameters["properties"], 0))
        read = self._calls.parse(self._calls.write([call]))
        if [(each.name, each.arguments) for each in read] != [(call.name, call.arguments)]:
            raise GrammarError(f"the model's format cannot spell the names of tool {self._name}")

    def _arguments(self, separator: str) -> str:
        """They come in the schema's order, and any that is not required may be left out."""
        writer, required = self._writer, self._parameters.get("required") or ()
        # The arguments from here on: if none has come before them, and if one has.
        as_first = as_later = writer.text("")
        for key, schema in reversed(self._parameters["properties"].items()):
            argument = writer.any_of(self._values_of(key, schema, 0))
            first, later = f"{argument} {as_later}", f"{separator} {argument} {as_later}"
            if key not in required:
                first, later = f"{first} | {as_first}", f"{later} | {as_later}"
            as_first, as_later = writer.rule(first), writer.rule(later)
        return as_first

    def _values_of(self, key: str, schema: object, depth: int) -> Iterator[str]:
        """Yield an expression for the key with each kind of value that it may have."""
        schema = schema if isinstance(schema, Mapping) else {}
        kind = schema.get("type")
        if choices := self._choices(schema):
            if depth == MAX_DEPTH:
                raise GrammarError(f"the type of {key} is nested more than {MAX_DEPTH} deep")
            for choice in choices:
                yield from self._values_of(key, choice, depth + 1)
        elif values := _values(schema):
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
            shared = {k: v for k, v in self._parameters.items() if k in ("$defs", "definitions")}
            value = self._writer.json({**shared, **schema})
            is_any_string = kind == "string" and schema.keys().isdisjoint(_STRING_LIMITS)
            if self._calls.has_python_words and is_any_string:
                value = f"({value} | {_SINGLE_QUOTED})"
            yield f"{head} {value} {self._markup(tail)}"

    def _choices(self, schema: Schema) -> list[object]:
        """Return the simpler schemas of which a value must fit one, if there are such."""
        if isinstance(kinds := schema.get("type"), list) and "enum" not in schema:
            return [{**schema, "type": kind} for kind in kinds]
        if path := schema.get("$ref"):
            target = self._parameters
            for step in path.split("/")[1:]:
                target = target[step]
            return [target]
        return [] if kinds else list(schema.get("anyOf") or schema.get("oneOf") or ())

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

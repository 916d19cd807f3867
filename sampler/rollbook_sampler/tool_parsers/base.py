"""The interface of a tool-call format, the calls that it returns, and the limits on both."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rollbook_core.errors import DataError
from rollbook_core.models.replies import after_reasoning

MAX_CALLS = 64  # in a reply
MAX_CHARACTERS = 200_000  # of a call, or of all the pythonic calls in a reply
MAX_DEPTH = 32
MAX_NAME_CHARACTERS = 256

Schema = Mapping[str, Any]  # a tool's description in OpenAI's layout, or a JSON schema within it
Tools = Mapping[str, Schema]  # the JSON schema of each tool's parameters, by its name


@dataclass(frozen=True)
class Call:
    id: str | None  # None unless the reply gives one
    name: str
    arguments: dict[str, object]
    error: str | None = None  # why it cannot be run, written for the model


class MalformedError(ValueError):
    """A call cannot be read. The message is written for the model."""


class CallFormat(ABC):
    """A format implements `read` and `write`. Others use `parse`, `render` and `instructions`."""

    markers: tuple[str, ...] = ()  # text that delimits calls, so arguments must escape it
    # These let grammars.py hold a reply to the format.
    argument_separator: str | None = None  # None if a call's arguments are one JSON object
    has_bare_strings = False  # as opposed to strings in JSON
    has_python_words = False  # its models may write True, False and None, or strings in 'quotes'
    loose_tags: tuple[str, ...] = ()  # a line break may stand before each

    @abstractmethod
    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        """Yield each call in the text, made by `checked_call` or `malformed_call`."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """Return text from which `read` gets these calls back. There is at least one."""

    def spellings(self, call: Call) -> list[str]:
        """Return each way in which this format's models write a call."""
        return [self.write([call])]

    def write_arguments(self, arguments: Mapping[str, object]) -> str:
        """Return the part of a written call that holds its arguments."""
        return self.to_json(arguments)

    @property
    def openers(self) -> tuple[str, ...]:
        """A reply is mere words up to the first of these."""
        return self.markers

    def describe(self, function: Schema) -> str:
        """Return a tool's line in `instructions`."""
        keys = ("name", "description", "parameters")
        return self.to_json({key: function[key] for key in keys if function.get(key)})

    def parse(self, text: str, schemas: Sequence[Schema] = ()) -> list[Call]:
        """Return the calls after a reply's reasoning. Malformed ones have `error` set."""
        functions = (each.get("function", each) for each in schemas)
        tools = {
            str(each.get("name")): each["parameters"]
            for each in functions
            if isinstance(each, Mapping) and isinstance(each.get("parameters"), Mapping)
        }
        calls = list(islice(self.read(after_reasoning(text), tools), MAX_CALLS + 1))
        if len(calls) > MAX_CALLS:
            calls[-1] = malformed_call(f"Only the first {MAX_CALLS} calls of a reply are read.")
        return calls

    def render(self, calls: Sequence[Call]) -> str:
        """Return the text that a model would write to make these calls."""
        return self.write(calls) if calls else ""

    def instructions(self, schemas: Sequence[Schema]) -> str:
        """Return system-prompt text for a model whose chat template knows nothing of tools."""
        if not schemas:
            return ""
        tools = "\n".join(self.describe(each.get("function", each)) for each in schemas)
        return f"Tools:\n{tools}\nTo call a tool, write:\n{self.example}"

    @property
    def example(self) -> str:
        return self.render([Call(None, "tool_name", {"argument": "value"})])

    @property
    def reserved(self) -> tuple[str, ...]:
        """The text that an argument cannot hold as it is."""
        return ("</think>", *self.markers)

    def bare(self, text: str) -> str:
        """Return a string for a format that has no escapes, if it can be read back."""
        if held := next((each for each in self.reserved if each in text), None):
            raise DataError(f"an argument cannot hold {held} in this model's format of calls")
        return text

    def to_json(self, value: object) -> str:
        """Return JSON in whose strings the format's markers are escaped."""
        text = json.dumps(value, ensure_ascii=False)
        for marker in self.reserved:
            text = text.replace(marker, f"\\u{ord(marker[0]):04x}{marker[1:]}")
        return text


def checked_call(name: object, arguments: dict[str, object], call_id: object = None) -> Call:
    """Return a call that can be stored and sent as strict JSON, or else a malformed one."""
    if (label := _label(name)) is None:
        return malformed_call("The call needs the name of a tool.", call_id=call_id)
    try:
        # Through JSON and back, which also joins escaped surrogate pairs.
        arguments = json.loads(json.dumps(arguments, allow_nan=False))
        json.dumps(arguments, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return malformed_call("The arguments hold text that is not valid Unicode.", name, call_id)
    except ValueError:
        return malformed_call("The arguments hold NaN or too large a number.", name, call_id)
    return Call(_label(call_id), label, arguments)


def malformed_call(why: str | MalformedError, name: object = None, call_id: object = None) -> Call:
    return Call(_label(call_id), _label(name) or "", {}, str(why))


def _label(value: object) -> str | None:
    """Return a name or an id, if it is short printable text."""
    text = value.strip() if isinstance(value, str) else ""
    return text if 0 < len(text) <= MAX_NAME_CHARACTERS and text.isprintable() else None

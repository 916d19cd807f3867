"""Formats with a tag for each argument: Qwen3-Coder, GLM, DeepSeek's DSML and Muse's ATEM.

They look like XML, but a value is bare text with no escapes. So it cannot hold the tags around it,
and its type comes from the tool's schema (values.py).
"""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from rollbook_core.models.channels import Muse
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
from rollbook_sampler.tool_parsers.reading import CharacterBudget, pieces_after
from rollbook_sampler.tool_parsers.values import typed, types_of


class _XmlFormat(CallFormat):
    """`markers` begin with the tag that opens a section of calls, or else a call."""

    begin_call: str
    end_call: str
    begin_argument: str
    end_argument: str
    name_pattern: str  # what follows `begin_call`
    key_pattern: str  # what follows `begin_argument`, up to the value
    argument_separator, has_bare_strings, has_python_words = "", True, True

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        if self.markers[0] in text and self.begin_call not in text:
            yield malformed_call(self._shape)
        budget = CharacterBudget(MAX_CHARACTERS)
        for piece in pieces_after(self.begin_call, text):
            if not (name := re.match(self.name_pattern, piece)):
                yield malformed_call(self._shape)
                continue
            body, closed, _ = piece[name.end() :].partition(self.end_call)
            if not closed:
                yield malformed_call(f"The call is never closed by {self.end_call}.", name[1])
            elif len(body) > MAX_CHARACTERS:
                why = f"The call is longer than {MAX_CHARACTERS} characters."
                yield malformed_call(why, name[1])
            else:
                try:
                    parameters = tools.get(name[1].strip(), {})
                    yield checked_call(name[1], self._arguments(body, parameters, budget))
                except MalformedError as error:
                    yield malformed_call(error, name[1])

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(map(self._write_call, calls))

    @abstractmethod
    def _write_call(self, call: Call) -> str: ...

    def _arguments(
        self, body: str, parameters: Schema, budget: CharacterBudget
    ) -> dict[str, object]:
        before, *pieces = body.split(self.begin_argument)
        if before.strip():
            raise MalformedError(self._shape)
        arguments: dict[str, object] = {}
        for piece in pieces:
            if not (found := re.match(self.key_pattern, piece)):
                raise MalformedError(self._shape)
            value, closed, after = piece[found.end() :].rpartition(self.end_argument)
            if not closed or after.strip():
                raise MalformedError(f"Each argument must end with {self.end_argument}.")
            if (key := found[1].strip()) in arguments:
                raise MalformedError("An argument is given twice.")
            types = types_of(parameters, key) or self._marked_types(found)
            arguments[key] = typed(self._unpadded(value), types, budget)
        return arguments

    def _marked_types(self, key: re.Match[str]) -> set[str]:
        """Return the types that the tag itself gives the value."""
        return set()

    def _unpadded(self, value: str) -> str:
        return value

    def _written(self, arguments: Mapping[str, object]) -> Iterator[tuple[str, str]]:
        for key, value in arguments.items():
            is_text = isinstance(value, str)
            yield key, self.bare(str(value)) if is_text else self.to_json(value)

    @property
    def reserved(self) -> tuple[str, ...]:
        tags = (self.begin_call, self.end_call, self.begin_argument, self.end_argument)
        return (*super().reserved, *tags)

    @property
    def _shape(self) -> str:
        return f"A call must be written as:\n{self.example}"


class Qwen3Coder(_XmlFormat):
    """Also Qwen3.5 and later, and Nemotron 3."""

    markers = ("<tool_call>", "<function=")
    begin_call, end_call = "<function=", "</function>"
    begin_argument, end_argument = "<parameter=", "</parameter>"
    name_pattern = key_pattern = r"([^<>\n]++)>"

    def _unpadded(self, value: str) -> str:
        """The tags have lines of their own. Any other space, such as an indent, is the value's."""
        return value.removeprefix("\n").removesuffix("\n")

    def _write_call(self, call: Call) -> str:
        arguments = self.write_arguments(call.arguments)
        return f"<tool_call>\n<function={call.name}>\n{arguments}</function>\n</tool_call>"

    def write_arguments(self, arguments: Mapping[str, object]) -> str:
        return "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in self._written(arguments))


class Glm(_XmlFormat):
    """GLM-4.5 and later, and Laguna. Some put line breaks between the tags."""

    markers = ("<tool_call>",)
    loose_tags = ("<arg_key>", "<arg_value>", "</tool_call>")
    begin_call, end_call = "<tool_call>", "</tool_call>"
    begin_argument, end_argument = "<arg_key>", "</arg_value>"
    name_pattern = r"\s*+([^\s<>{}\"]++)"
    key_pattern = r"([^<>\n]++)</arg_key>\s*+<arg_value>"

    def _write_call(self, call: Call) -> str:
        return f"<tool_call>{call.name}{self.write_arguments(call.arguments)}</tool_call>"

    def write_arguments(self, arguments: Mapping[str, object]) -> str:
        return "".join(
            f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in self._written(arguments)
        )


class _InvokeFormat(_XmlFormat):
    """A section of `invoke` tags with `parameter` tags inside, all under one prefix."""

    name_pattern = r' name="([^"\n]++)">'
    key_pattern = r' name="([^"\n]++)"(?: string="(true|false)")?>'

    def __init__(self, prefix: str, section: str) -> None:
        self.begin_call, self.end_call = f"<{prefix}invoke", f"</{prefix}invoke>"
        self.begin_argument, self.end_argument = f"<{prefix}parameter", f"</{prefix}parameter>"
        self.markers = (f"<{prefix}{section}>", f"</{prefix}{section}>", self.begin_call)

    def write(self, calls: Sequence[Call]) -> str:
        return f"{self.markers[0]}\n{super().write(calls)}\n{self.markers[1]}"

    def _write_call(self, call: Call) -> str:
        arguments = self.write_arguments(call.arguments)
        return f'{self.begin_call} name="{call.name}">\n{arguments}{self.end_call}'

    def write_arguments(self, arguments: Mapping[str, object]) -> str:
        return "".join(
            f'{self.begin_argument} name="{key}"{self._mark(arguments[key])}>'
            f"{text}{self.end_argument}\n"
            for key, text in self._written(arguments)
        )

    def _mark(self, value: object) -> str:
        return ""


class Dsml(_InvokeFormat):
    """DeepSeek V3.2 and later, whose tags say whether a value is a string."""

    def _marked_types(self, key: re.Match[str]) -> set[str]:
        return {"string"} if key[2] == "true" else set()

    def _mark(self, value: object) -> str:
        return f' string="{"true" if isinstance(value, str) else "false"}"'


class Atem(_InvokeFormat):
    """Muse, which sends each call to its tool as a message of its own."""

    def __init__(self) -> None:
        super().__init__("atem:", "function_calls")

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        # Text with no header counts as the answer. A call in there is still meant as one.
        parts = (part.text for part in Muse().parts(text) if part.kind != "reasoning")
        return super().read("\n".join(parts), tools)

    def write(self, calls: Sequence[Call]) -> str:
        sections = [_InvokeFormat.write(self, [call]) for call in calls]
        messages = (f" to={c.name}<|message|>{s}" for c, s in zip(calls, sections, strict=True))
        return Muse.end_reasoning.join(messages)

    @property
    def reserved(self) -> tuple[str, ...]:
        return (*super().reserved, *Muse.tokens)

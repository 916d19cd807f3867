"""DeepSeek V3, V3.1 and Kimi K2: special tokens around a section of calls, and around each call."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from rollbook_sampler.tool_parsers.base import Call, CallFormat, Tools, malformed_call
from rollbook_sampler.tool_parsers.reading import call_with, pieces_after


class _SectionFormat(CallFormat):
    """`markers` open the section and a call, divide the call, and close the call and section."""

    _call_separator = ""

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        section, begin, divider, end, _ = self.markers
        if section in text and begin not in text:
            yield malformed_call("The section of tool calls holds no call.")
        for piece in pieces_after(begin, text):
            inside, closed, _ = piece.partition(end)
            head, divided, body = inside.partition(divider)
            if not closed:
                yield malformed_call("The call is never closed.")
            elif not divided:
                yield malformed_call("The call lacks the token that divides its two parts.")
            else:
                yield self._read_call(head.strip(), body.strip())

    def write(self, calls: Sequence[Call]) -> str:
        section, begin, divider, end, section_end = self.markers
        parts = (divider.join(self._write_call(call, index)) for index, call in enumerate(calls))
        return (
            section + self._call_separator.join(begin + part + end for part in parts) + section_end
        )

    @abstractmethod
    def _read_call(self, head: str, body: str) -> Call: ...

    @abstractmethod
    def _write_call(self, call: Call, index: int) -> tuple[str, str]: ...


class DeepSeekV3(_SectionFormat):
    markers = (
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    )
    _call_separator = "\n"

    def _read_call(self, head: str, body: str) -> Call:
        name, fenced, rest = body.partition("```")
        if not fenced or not rest.endswith("```"):
            why = "The arguments must follow the name, in a ```json block."
            return malformed_call(why, body.partition("\n")[0])
        return call_with(name, rest.removeprefix("json").removesuffix("```"))

    def _write_call(self, call: Call, index: int) -> tuple[str, str]:
        return "function", f"{call.name}\n```json\n{self.to_json(call.arguments)}\n```"


class DeepSeekV31(_SectionFormat):
    markers = DeepSeekV3.markers

    def _read_call(self, head: str, body: str) -> Call:
        return call_with(head, body)

    def _write_call(self, call: Call, index: int) -> tuple[str, str]:
        return call.name, self.to_json(call.arguments)


class KimiK2(_SectionFormat):
    markers = (
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    )
    _ID = re.compile(r"(?:functions\.)?+(.*):[0-9]++")

    def _read_call(self, head: str, body: str) -> Call:
        if not (found := self._ID.fullmatch(head)):
            return malformed_call("A call's id must be functions.NAME:INDEX.")
        return call_with(found[1], body, head)

    def _write_call(self, call: Call, index: int) -> tuple[str, str]:
        # The id is the only place for the name, so an id of another shape cannot be kept.
        found = self._ID.fullmatch(call.id or "")
        call_id = found[0] if found and found[1] == call.name else f"functions.{call.name}:{index}"
        return call_id, self.to_json(call.arguments)

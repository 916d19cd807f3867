"""What every tool-call format does."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from rollbook_core.models.replies import after_reasoning
from rollbook_sampler.tool_parsers.call import Call, malformed_call
from rollbook_sampler.tool_parsers.limits import MAX_CALLS

Schema = Mapping[str, Any]


class CallFormat(ABC):
    markers: tuple[str, ...] = ()  # text that delimits calls, so arguments must escape it

    def parse(self, text: str) -> list[Call]:
        """Return the calls after a reply's reasoning. Malformed ones have `error` set."""
        calls = list(islice(self._read(after_reasoning(text)), MAX_CALLS + 1))
        if len(calls) > MAX_CALLS:
            calls[-1] = malformed_call(f"Only the first {MAX_CALLS} calls of a reply are read.")
        return calls

    def render(self, calls: Sequence[Call]) -> str:
        """Return the text that a model would write to make these calls."""
        return self._write(calls) if calls else ""

    def instructions(self, schemas: Sequence[Schema]) -> str:
        """Return system-prompt text for a model whose chat template knows nothing of tools."""
        if not schemas:
            return ""
        tools = "\n".join(self._describe(each.get("function", each)) for each in schemas)
        example = self.render([Call(None, "tool_name", {"argument": "value"})])
        return f"Tools:\n{tools}\nTo call a tool, write:\n{example}"

    @abstractmethod
    def _read(self, text: str) -> Iterator[Call]: ...

    @abstractmethod
    def _write(self, calls: Sequence[Call]) -> str: ...

    def _describe(self, function: Schema) -> str:
        keys = ("name", "description", "parameters")
        return self._json({key: function[key] for key in keys if function.get(key)})

    def _json(self, value: Any) -> str:
        return self._escape(json.dumps(value, ensure_ascii=False))

    def _escape(self, literal: str) -> str:
        """Respell markers inside the strings of a JSON or Python literal."""
        for marker in ("</think>", *self.markers):
            literal = literal.replace(marker, f"\\u{ord(marker[0]):04x}{marker[1:]}")
        return literal


def pieces_after(marker: str, text: str) -> list[str]:
    """Return what follows each marker, up to one more than a reply may have calls."""
    return text.split(marker, MAX_CALLS + 2)[1:]

"""gpt-oss and Inkling: each call is a message to its tool, whose body is JSON."""

from collections.abc import Iterator, Sequence

from rollbook_core.models import channels
from rollbook_sampler.tool_parsers.base import (
    Call,
    CallFormat,
    MalformedError,
    Tools,
    malformed_call,
)
from rollbook_sampler.tool_parsers.reading import (
    call_from_object,
    call_with,
    decode,
    end_of_bracket,
)


class Harmony(CallFormat):
    """The recipient may stand before the channel, as the template has it, or after it."""

    markers = ("<|call|>", *channels.Harmony.tokens)

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        for part in channels.Harmony().parts(text):
            if part.kind == "call":
                yield call_with(part.recipient, part.text)

    def write(self, calls: Sequence[Call]) -> str:
        # The last `<|call|>` is the token that ends the turn.
        return "<|call|><|start|>assistant".join(
            f" to=functions.{call.name}<|channel|>commentary json<|message|>"
            + self.to_json(call.arguments)
            for call in calls
        )


class Inkling(CallFormat):
    markers = (channels.Inkling.begin_call, *channels.Inkling.tokens)

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        for part in channels.Inkling().parts(text):
            if part.kind == "call":
                try:
                    end_of_bracket(part.text, 0)
                    yield call_from_object(decode(part.text), "args")
                except MalformedError as error:
                    yield malformed_call(error)

    def write(self, calls: Sequence[Call]) -> str:
        bodies = (self.to_json({"name": call.name, "args": call.arguments}) for call in calls)
        return "<|message_model|>".join(
            f"{call.name}{channels.Inkling.begin_call}{body}<|end_message|>"
            for call, body in zip(calls, bodies, strict=True)
        )

    def spellings(self, call: Call) -> list[str]:
        """Its template puts no spaces between the name and the arguments."""
        spaced = self.write([call])
        return [spaced, spaced.replace('{"name": ', '{"name":').replace(', "args": ', ',"args":')]

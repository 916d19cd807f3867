"""A turn in progress: the reply, its calls and what they returned."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from rollbook_core.records import Ids, Message, Span, ToolCall, TurnState
from rollbook_sampler.browse import BrowseAgent
from rollbook_sampler.calls import Call
from rollbook_sampler.episodes.context import Context
from rollbook_sampler.tools.results import ToolResult, failed, json_text
from rollbook_sampler.tools.session import Session

_WORST_FIRST: tuple[TurnState, ...] = ("failed", "repeaterror", "formaterror", "toolfailed")


@dataclass
class OpenTurn:
    ids: Ids
    spans: tuple[Span, ...]
    text: str  # with special tokens, in which some formats write their calls
    marks: set[TurnState]
    calls: list[ToolCall] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    observation: str | None = None

    @property
    def state(self) -> TurnState:
        return next((state for state in _WORST_FIRST if state in self.marks), "completed")

    @property
    def responses(self) -> list[Message]:
        told = [] if self.observation is None else [{"role": "user", "content": self.observation}]
        return [
            {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": call.result}
            for call in self.calls
        ] + told


class Caller:
    """Runs an episode's calls, and notes each in its turn."""

    def __init__(self, session: Session, browser: BrowseAgent | None, question: str) -> None:
        self.schemas = session.schemas
        self._session, self._browser, self._question = session, browser, question
        # Nine letters and digits, the only kind of id that Mistral's templates accept.
        self._ids = (f"call{number:05}" for number in count(1))

    async def run(self, calls: Sequence[Call], context: Context, turn: OpenTurn) -> None:
        for call in calls:
            began = time.monotonic()
            result = await self._result(call, context, turn)
            images = (f"[image: {image.mime_type}]" for image in result.images)
            shown = "\n".join(filter(None, [result.content, *images]))
            asked = (call.id or next(self._ids), call.name, json_text(call.arguments))
            turn.calls.append(ToolCall(*asked, shown, result.failure, time.monotonic() - began))
            turn.results.append(result)
            turn.marks.update(filter(None, [result.failure]))

    async def _result(self, call: Call, context: Context, turn: OpenTurn) -> ToolResult:
        def history() -> list[Message]:
            return [*context.messages, {"role": "assistant", "content": turn.text}, *turn.responses]

        if call.error:
            return failed("formaterror", "malformed call", call.error)
        names = context.tool_names  # fewer than the session's, if a tool has chosen some
        if call.name not in names and len(names) < len(self.schemas):
            return failed("toolfailed", "unknown tool", f"The tools are {', '.join(names)}.")
        condense = None
        if browser := self._browser:
            condense = partial(browser.condense, call.name, call.arguments, question=self._question)
        return await self._session.call(call.name, call.arguments, history, condense)

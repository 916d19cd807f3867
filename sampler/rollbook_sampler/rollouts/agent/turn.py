"""A turn in progress: the reply, its calls and what they returned."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from rollbook_core.data.rows import BadRowError
from rollbook_core.models.vision.images import decode_image
from rollbook_core.models.vision.media_tags import media_tag
from rollbook_core.types import Ids, Message, Span, ToolCall, TurnState
from rollbook_sampler.rollouts.agent.agent import Agent
from rollbook_sampler.rollouts.agent.context import Context, as_text
from rollbook_sampler.tool_parsers import Call
from rollbook_sampler.tools.session import ToolSession
from rollbook_sampler.tools.tool import ToolImage, ToolResult, failed, json_text

_WORST_FIRST: tuple[TurnState, ...] = ("failed", "repeaterror", "formaterror", "toolfailed")


@dataclass
class PendingTurn:
    ids: Ids
    spans: tuple[Span, ...]
    text: str  # with special tokens, in which some formats write their calls
    states: set[TurnState] = field(default_factory=set)  # all that went wrong
    calls: list[ToolCall] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    shown: list[str] = field(default_factory=list)  # each result, with its pictures
    observation: str | None = None
    reward: float | None = None

    @property
    def state(self) -> TurnState:
        return next((state for state in _WORST_FIRST if state in self.states), "completed")

    @property
    def responses(self) -> list[Message]:
        messages: list[Message] = [
            {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": shown}
            for call, shown in zip(self.calls, self.shown, strict=True)
        ]
        if self.observation is not None:
            messages.append({"role": "user", "content": self.observation})
        return messages


class ToolRunner:
    """Runs an episode's calls, and notes each in its turn."""

    def __init__(self, session: ToolSession, agent: Agent, question: str) -> None:
        self.schemas = session.schemas
        self._session, self._agent, self._question = session, agent, question
        # Nine letters and digits, the only kind of id that Mistral's templates accept.
        self._ids = (f"call{number:05}" for number in count(1))

    async def run(self, calls: Sequence[Call], context: Context, turn: PendingTurn) -> None:
        for call in calls:
            began = time.monotonic()
            result = await self._result(call, context, turn)
            images = [await self._show(image) for image in result.images]
            stored = _join_lines(result.content, *(note for note, _ in images))
            shown = _join_lines(result.content, *(tag for _, tag in images))
            call_id, arguments = call.id or next(self._ids), json_text(call.arguments)
            seconds = time.monotonic() - began
            turn.calls.append(
                ToolCall(call_id, call.name, arguments, stored, result.failure, seconds)
            )
            turn.results.append(result)
            turn.shown.append(shown)
            if result.failure:
                turn.states.add(result.failure)

    async def _show(self, image: ToolImage) -> tuple[str, str]:
        """Return an image's place in the stored text, and in what the model is shown."""
        note = f"[image: {image.mime_type}]"
        if (preparer := self._agent.preparer) is None:
            return note, note
        try:
            picture = await asyncio.to_thread(lambda: preparer.image(decode_image(image.data)))
        except BadRowError as error:
            note = f"[image left out: {error.reason}]"
            return note, note
        return note, media_tag(picture)

    async def _result(self, call: Call, context: Context, turn: PendingTurn) -> ToolResult:
        def history() -> list[Message]:
            reply = {"role": "assistant", "content": turn.text}
            return [*context.messages, reply, *as_text(turn.responses)]

        if call.error:
            return failed("formaterror", "malformed call", call.error)
        names = context.tool_names  # fewer than the session's, if a tool has chosen some
        if call.name not in names and len(names) < len(self.schemas):
            return failed("toolfailed", "unknown tool", f"The tools are {', '.join(names)}.")
        condense = None
        if browser := self._agent.browser:
            condense = partial(browser.condense, call.name, call.arguments, question=self._question)
        return await self._session.call(call.name, call.arguments, history, condense)


def _join_lines(*texts: str) -> str:
    return "\n".join(text for text in texts if text)

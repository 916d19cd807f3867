"""One episode: replies, tool calls and context resets, until one of its endings."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

import numpy as np

from rollbook_core.errors import DataError, first_line
from rollbook_core.records import (
    Ending,
    Episode,
    Ids,
    Message,
    Row,
    Sampling,
    Span,
    Task,
    ToolCall,
    Trajectory,
    Turn,
    TurnState,
    derive_seed,
)
from rollbook_sampler.browse import SummaryError
from rollbook_sampler.calls import Call
from rollbook_sampler.calls.answers import find_answer
from rollbook_sampler.engines import Generation
from rollbook_sampler.episodes.agent import Agent
from rollbook_sampler.episodes.context import Context
from rollbook_sampler.episodes.environment import Environment, EnvironmentFailedError
from rollbook_sampler.tools.results import ToolResult, failed, json_text

ATTEMPTS, SECONDS_BETWEEN_ATTEMPTS = 7, 5.0
_WORST_FIRST: tuple[TurnState, ...] = ("failed", "repeaterror", "formaterror", "toolfailed")

Generate = Callable[[Ids, int], Awaitable[Generation]]  # from a prompt and a seed


class _GenerationFailedError(Exception):
    pass


@dataclass
class _Turn:
    """A reply, and what is known of it so far."""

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


class Loop:
    def __init__(
        self,
        agent: Agent,
        task: Task,
        prompt: list[Message],
        generate: Generate,
        sampling: Sampling,
    ) -> None:
        self._agent, self._settings, self._task = agent, agent.settings, task
        self._prompt, self._generate, self._sampling = prompt, generate, sampling
        self._environment = Environment(agent.environment) if agent.environment else None
        self._steps = bool(self._environment and self._environment.steps)
        self._context: Context | None = None
        self._turns: list[Turn] = []
        self._call_numbers = count(1)
        self._answer: str | None = None

    async def run(self, seed: int, group_seed: int) -> Trajectory:
        ending: Ending
        error = None
        try:
            async with AsyncExitStack() as stack:
                self._context = await self._begin(stack, group_seed)
                ending = await self._play(self._context, seed)
                if self._environment:
                    await self._environment.settle()
        except (_GenerationFailedError, EnvironmentFailedError, SummaryError, DataError) as cause:
            ending, error = "failed_error", str(cause)
        return self._trajectory(ending, error, seed)

    async def _begin(self, stack: AsyncExitStack, group_seed: int) -> Context:
        prompt, chat = self._prompt, self._agent.chat
        if environment := self._environment:
            await environment.make()
            stack.push_async_callback(environment.close)
            if seen := await environment.reset(self._task, group_seed):
                text = f"{prompt[-1]['content']}\n\n{chat.quoted(seen)}"
                prompt = [*prompt[:-1], prompt[-1] | {"content": text}]
        session = self._agent.toolbox.session(environment.tools if environment else ())
        self._session = await stack.enter_async_context(session)
        hides_hint = self._settings.remove_experience
        return Context(chat, prompt, self._session.schemas, hides_hint=hides_hint)

    async def _play(self, context: Context, seed: int) -> Ending:
        if (limit := self._agent.context_limit) and len(context.tokens) > limit:
            raise DataError(f"with the environment's text, the prompt is over {limit} tokens")
        for number in range(1, self._settings.turns + 1):
            turn = await self._reply(context, seed if number == 1 else derive_seed(seed, number))
            try:
                ending = await self._respond(context, turn)
            finally:
                self._record(context, turn, number)
            if ending := ending or await self._go_on(context, turn, number):
                return ending
        return "turns_limit_error"

    async def _reply(self, context: Context, seed: int) -> _Turn:
        made, tokenizer = (
            await self._generate_with_retries(context.tokens, seed),
            self._agent.chat.tokenizer,
        )
        ids = made.row.tokens[len(context.tokens) :]
        text = tokenizer.decode(tokenizer.without_eos(ids), keep_special=True)
        return _Turn(ids, made.row.spans, text, {"failed"} if made.ending == "length" else set())

    async def _generate_with_retries(self, prompt: Ids, seed: int) -> Generation:
        for attempt in count(1):
            try:
                return await self._generate(prompt, seed)
            except Exception as error:  # an engine may raise anything
                if attempt == ATTEMPTS:
                    cause = f"the engine failed {attempt} times: {first_line(error)}"
                    raise _GenerationFailedError(cause) from error
            await asyncio.sleep(SECONDS_BETWEEN_ATTEMPTS)
        raise AssertionError

    async def _respond(self, context: Context, turn: _Turn) -> Ending | None:
        """Take the answer, or run the calls, or let the environment act."""
        if not self._steps and (answer := find_answer(turn.text, self._answer_schema)):
            self._answer = answer
            return "answered"
        calls = self._agent.chat.calls.parse(turn.text) if context.tools else []
        for call in calls:
            await self._call(context, turn, call)
        if not calls and self._environment and self._steps:
            turn.observation, is_over = await self._environment.step(turn.text)
            if is_over:
                return "done"
        elif not calls and self._settings.end_on_plain_reply and not turn.marks:
            self._answer = turn.text.strip()
            return "answered"
        if context.times_said(turn.text):
            turn.marks.add("repeaterror")
        return None

    async def _call(self, context: Context, turn: _Turn, call: Call) -> None:
        def history() -> list[Message]:
            return [*context.messages, {"role": "assistant", "content": turn.text}, *turn.responses]

        began, names = time.monotonic(), context.tool_names
        if call.error:
            result = failed("formaterror", "malformed call", call.error)
        elif call.name not in names and len(names) < len(self._session.schemas):
            result = failed("toolfailed", "unknown tool", f"The tools are {', '.join(names)}.")
        else:
            condense = None
            if browser := self._agent.browser:
                condense = partial(
                    browser.condense, call.name, call.arguments, question=self._question
                )
            result = await self._session.call(call.name, call.arguments, history, condense)
        images = (f"[image: {image.mime_type}]" for image in result.images)
        text = "\n".join(filter(None, [result.content, *images]))
        # Nine letters and digits, the only kind of id that Mistral's templates accept.
        call_id = call.id or f"call{next(self._call_numbers):05}"
        seconds = time.monotonic() - began
        turn.calls.append(
            ToolCall(call_id, call.name, json_text(call.arguments), text, result.failure, seconds)
        )
        turn.results.append(result)
        turn.marks.update(filter(None, [result.failure]))

    def _record(self, context: Context, turn: _Turn, number: int) -> None:
        spans = [replace(span, state=turn.state, turn=number) for span in turn.spans]
        context.record(turn.ids, spans)
        self._turns.append(Turn(turn.text, turn.state, tuple(turn.calls), turn.observation))

    async def _go_on(self, context: Context, turn: _Turn, number: int) -> Ending | None:
        """Make the next turn's context, unless repetition or length ends the episode."""
        settings = self._settings
        context.append(turn.text, turn.ids, turn.responses)
        repeats = 0 < settings.repetition_early_stop_times <= context.times_said(turn.text)
        if repeats and not settings.enable_repetition_compress:
            return "repetition_error"
        self._apply_rewrites(context, turn)
        wants_reset = repeats or self._agent.is_full(len(context.tokens))
        if wants_reset and settings.new_context != "disabled":
            if number == settings.turns:
                return None  # nobody would read the new context
            await self._reset(context)
        return "length_limit_error" if self._agent.is_full(len(context.tokens)) else None

    def _apply_rewrites(self, context: Context, turn: _Turn) -> None:
        for result in turn.results:
            if (chosen := result.chosen_tools) is not None:
                schemas = self._session.schemas
                context.replace_tools([s for s in schemas if s["function"]["name"] in chosen])
                self._note_rewrite("chosen_tools")
            if result.messages is not None:
                context.replace_history(result.messages)
                self._note_rewrite("messages")

    async def _reset(self, context: Context) -> None:
        if self._settings.new_context == "discard_all_tools":
            context.discard_tool_messages()
        else:
            assert self._agent.browser is not None
            summary = await self._agent.browser.summarise(self._question, context.since_prompt)
            context.replace_by_summary(summary)
        self._note_rewrite(self._settings.new_context)

    def _note_rewrite(self, kind: str) -> None:
        self._turns[-1] = replace(self._turns[-1], rewrite=kind)

    @property
    def _question(self) -> str:
        asked = (each["content"] for each in reversed(self._prompt) if each["role"] == "user")
        return str(self._task.columns.get("question") or next(asked, ""))

    @property
    def _answer_schema(self) -> str:
        return str(self._task.columns.get("answer_schema") or "answer")

    def _trajectory(self, ending: Ending, error: str | None, seed: int) -> Trajectory:
        tokenizer, context = self._agent.chat.tokenizer, self._context
        if context and context.rows:
            rows = tuple(context.rows)
            reply = rows[-1].tokens[rows[-1].turns[-1][0].start :]
        else:
            rows, reply = (
                (Row(self._agent.chat.opening(self._prompt, []), ()),),
                np.zeros(0, np.int32),
            )
        needs_tags = not (self._steps or self._settings.end_on_plain_reply)
        episode = Episode(
            tuple(self._turns),
            self._answer,
            self._answer_schema if needs_tags else None,
            self._environment.reward if self._environment else None,
            error,
        )
        # Tags may be special tokens, and a reward must find the answer that the loop found.
        text = tokenizer.decode(tokenizer.without_eos(reply), keep_special=needs_tags)
        return Trajectory(rows, text, ending, self._sampling, seed, episode=episode)

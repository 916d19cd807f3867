"""The agent loop: one episode, from its first prompt to one of its endings.

In each turn the model replies. An answer ends the episode. Otherwise the reply's calls are run, or
the environment takes a step, and what comes back is appended to the context. A context that is full
or repeats itself is then reset, if the config says how, or else ends the episode. A failure of the
engine, the environment or the summariser ends it too, as `failed_error`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial

from rollbook_core.data.schemas.chat import last_user_message
from rollbook_core.errors import DataError, first_line
from rollbook_core.models.conversations import split_prefill
from rollbook_core.models.replies import final_answer
from rollbook_core.models.vision.media_tags import pictures_in, readable
from rollbook_core.types import (
    Ending,
    Episode,
    Experts,
    Ids,
    MediaItem,
    Message,
    Row,
    Sampling,
    Task,
    Trajectory,
    Turn,
    derive_seed,
)
from rollbook_sampler.engines import Generation
from rollbook_sampler.environments.base import EnvironmentFailedError
from rollbook_sampler.rollouts.agent.agent import Agent
from rollbook_sampler.rollouts.agent.context import Context
from rollbook_sampler.rollouts.agent.environment import tools_to_show
from rollbook_sampler.rollouts.agent.turn import PendingTurn, ToolRunner
from rollbook_sampler.rollouts.prompting import hints_in
from rollbook_sampler.tools.browse import SummaryError
from rollbook_sampler.tools.python.threads import one_thread

ATTEMPTS, SECONDS_BETWEEN_ATTEMPTS = 7, 5.0

Generate = Callable[[Ids, int, Sequence[MediaItem]], Awaitable[Generation]]  # the int is a seed


class _GenerationFailedError(Exception):
    pass


class AgentLoop:
    def __init__(
        self,
        agent: Agent,
        task: Task,
        prompt: list[Message],
        generate: Generate,
        sampling: Sampling,
        teacher_hint: str | None = None,
    ) -> None:
        self._agent, self._settings, self._task = agent, agent.settings, task
        self._prompt, self._prefill = split_prefill(prompt)
        self._generate, self._sampling, self._teacher_hint = generate, sampling, teacher_hint
        self._environment = agent.environment.new() if agent.environment else None
        self._context: Context | None = None
        self._turns: list[Turn] = []
        self._answer: str | None = None
        self._opening: str | None = None
        self._completion = ""

    async def run(self, seed: int, group_seed: int) -> Trajectory:
        ending: Ending
        error = None
        try:
            async with AsyncExitStack() as stack:
                self._context = await self._begin(stack, group_seed)
                ending = await self._play(self._context, seed)
                if self._environment:
                    await self._environment.add_final_reward()
        except (_GenerationFailedError, EnvironmentFailedError, SummaryError, DataError) as cause:
            ending, error = "failed_error", str(cause)
        return self._trajectory(ending, error, seed)

    async def _begin(self, stack: AsyncExitStack, group_seed: int) -> Context:
        prompt, chat = self._prompt, self._agent.chat
        modules = self._agent.toolbox.new_modules()
        if environment := self._environment:
            stack.enter_context(one_thread())
            await environment.make(modules)
            stack.push_async_callback(environment.close)
            if seen := await environment.reset(self._task, group_seed):
                self._opening = seen
                text = "\n\n".join(filter(None, [prompt[-1]["content"], chat.quoted(seen)]))
                prompt = [*prompt[:-1], prompt[-1] | {"content": text}]
            session = environment.tool_session(self._agent.toolbox, modules)
        else:
            session = self._agent.toolbox.session((), modules)
        opened = await stack.enter_async_context(session)
        self._tools = ToolRunner(opened, self._agent, self._question)
        hints = hints_in(self._prompt) if self._settings.remove_experience else []
        tools = tools_to_show(self._task, opened.schemas, self._agent.environment)
        return Context(chat, prompt, tools, hints, self._prefill, self._teacher_hint)

    async def _play(self, context: Context, seed: int) -> Ending:
        if (limit := self._agent.context_limit) and len(context.tokens) > limit:
            raise DataError(f"with the environment's text, the prompt is over {limit} tokens")
        for number in range(1, self._settings.turns + 1):
            turn_seed = seed if number == 1 else derive_seed(seed, number)
            turn, experts = await self._reply(context, turn_seed)
            try:
                ending = await self._respond(context, turn)
            finally:
                self._record(context, turn, number, experts)
            if ending is None:
                ending = await self._prepare_next_turn(context, turn, number)
            if ending is not None:
                return ending
        return "turns_limit_error"

    async def _reply(self, context: Context, seed: int) -> tuple[PendingTurn, Experts | None]:
        made = await _with_retries(partial(self._generate, context.tokens, seed, context.pictures))
        ids, tokenizer = made.row.tokens[len(context.tokens) :], self._agent.chat.tokenizer
        text = tokenizer.decode_after(context.lead, tokenizer.without_eos(ids))
        self._completion = tokenizer.completion(context.lead, tokenizer.without_eos(ids))
        turn = PendingTurn(ids, made.row.spans, text)
        if made.ending == "length":
            turn.states.add("failed")
        return turn, made.row.experts

    async def _respond(self, context: Context, turn: PendingTurn) -> Ending | None:
        """Take the answer, or run the calls, or let the environment act."""
        settings, chat = self._settings, self._agent.chat
        reply = chat.without_reasoning(self._completion)
        if not self._has_step and (answer := final_answer(reply, self._answer_schema)):
            self._answer = answer
            return "answered"
        can_call = context.tools and self._tools.schemas
        if can_call and (calls := chat.read_calls(turn.text, context.tools)):
            await self._tools.run(calls, context, turn)
            if self._environment:
                turn.reward, is_over = self._environment.after_calls()
                if is_over:
                    return "done"
        elif self._environment and self._has_step:
            turn.observation, turn.reward, is_over = await self._environment.step(self._completion)
            if is_over:
                return "done"
            # In a game, the same move twice is no mistake unless the config says so.
            if settings.repetition_early_stop_times <= 0:
                return None
        elif settings.end_on_plain_reply and not turn.states:
            self._answer = reply.strip()
            return "answered"
        if context.count_repeats(turn.text):
            turn.states.add("repeaterror")
        return None

    def _record(
        self, context: Context, turn: PendingTurn, number: int, experts: Experts | None
    ) -> None:
        spans = [replace(span, state=turn.state, turn=number) for span in turn.spans]
        context.record(turn.ids, spans, experts)
        self._turns.append(
            Turn(turn.text, turn.state, tuple(turn.calls), turn.observation, reward=turn.reward)
        )

    async def _prepare_next_turn(
        self, context: Context, turn: PendingTurn, number: int
    ) -> Ending | None:
        """Make the next turn's context, unless repetition or length ends the episode."""
        settings = self._settings
        context.append(turn.text, turn.ids, turn.responses)
        repeats = 0 < settings.repetition_early_stop_times <= context.count_repeats(turn.text)
        if repeats and not settings.enable_repetition_compress:
            return "repetition_error"
        self._apply_rewrites(context, turn)
        wants_reset = repeats or self._agent.is_full(len(context.tokens))
        if wants_reset and settings.new_context != "disabled":
            if number == settings.turns:
                return None  # nobody would read the new context
            await self._reset(context)
        return "length_limit_error" if self._agent.is_full(len(context.tokens)) else None

    def _apply_rewrites(self, context: Context, turn: PendingTurn) -> None:
        for result in turn.results:
            if (chosen := result.chosen_tools) is not None:
                schemas = self._tools.schemas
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
    def _has_step(self) -> bool:
        return bool(self._environment and self._environment.steps)

    @property
    def _question(self) -> str:
        asked = last_user_message(self._prompt)["content"]
        return str(self._task.columns.get("question") or readable(asked))

    @property
    def _answer_schema(self) -> str:
        return str(self._task.columns.get("answer_schema") or "answer")

    def _trajectory(self, ending: Ending, error: str | None, seed: int) -> Trajectory:
        if (context := self._context) and context.rows:
            rows = tuple(context.rows)
        else:
            rows = (Row(self._agent.chat.opening(self._prompt, [], self._prefill).ids, ()),)
        needs_tags = not (self._has_step or self._settings.end_on_plain_reply)
        episode = Episode(
            tuple(self._turns),
            self._answer,
            self._answer_schema if needs_tags else None,
            self._environment.reward if self._environment else None,
            error,
            self._opening,
        )
        text = self._completion
        pictures = context.pictures if context else pictures_in(self._prompt)
        return Trajectory(rows, text, ending, self._sampling, seed, "policy", episode, pictures)


async def _with_retries(generate: Callable[[], Awaitable[Generation]]) -> Generation:
    for _ in range(ATTEMPTS - 1):
        with suppress(Exception):  # an engine may raise anything
            return await generate()
        await asyncio.sleep(SECONDS_BETWEEN_ATTEMPTS)
    try:
        return await generate()
    except Exception as error:
        cause = f"the engine failed {ATTEMPTS} times: {first_line(error)}"
        raise _GenerationFailedError(cause) from error

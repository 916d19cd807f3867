"""Turning an assigned task into trajectories."""

import asyncio
from collections.abc import Sequence
from dataclasses import fields, replace

from rollbook_core.errors import ConfigError, DataError
from rollbook_core.models.conversations import kwargs_of, split_prefill, tools_of
from rollbook_core.models.tokenizer import Prompt, Tokenizer
from rollbook_core.models.vision.media_tags import pictures_in, prompt_of
from rollbook_core.types import (
    Ids,
    MediaItem,
    Message,
    Origin,
    Sampling,
    Task,
    Trajectory,
    Unhinted,
    as_messages,
    derive_seed,
)
from rollbook_sampler.engines import Engine, Generation, Generator, ReadsTasks, UnusableTaskError
from rollbook_sampler.rollouts.agent.agent import Agent
from rollbook_sampler.rollouts.agent.loop import Loop
from rollbook_sampler.rollouts.hints import hints_in, without
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage.queues.sampling import Assignment

__all__ = ["Rollouts", "UnusableTaskError"]


class Rollouts:
    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: SamplerSettings,
        system_prompt: str | None,
        seed: int,
        agent: Agent | None = None,
    ) -> None:
        self._tokenizer, self._settings, self._agent = tokenizer, settings, agent
        self._system_prompt, self._seed = system_prompt, seed
        self._sampling = _sampling(settings, tokenizer)
        self.generating = 0  # rollouts that are in an engine, not waiting for a tool
        self.finished_early = 0  # episodes that only wait for the rest of their group

    async def sample(
        self, work: Assignment, policy: Engine, reference: Engine | None
    ) -> list[Trajectory]:
        """Sample a group. With a reference, a training group is one rollout from each engine."""
        messages = as_messages(prompt_of(work.task), self._system_prompt)
        prompt = self._checked_prompt(work.task, messages)

        async def part(engine: Engine, origin: Origin, slots: range) -> list[Trajectory]:
            # From the task's place in the data, so that sampling it again gives the same rollouts.
            seeds = [self._seed_of(work, slot) for slot in slots]
            if self._agent:
                agent = replace(
                    self._agent, chat=self._agent.chat.with_kwargs(kwargs_of(work.task))
                )
                made = await self._episodes(agent, engine, work, messages, seeds)
            else:
                made = await self._replies(engine, work, messages, prompt, seeds)
            return [replace(each, origin=origin) for each in made]

        if reference is None or work.split == "eval":
            return await part(policy, "policy", work.slots)
        own, other = await asyncio.gather(
            part(policy, "policy", work.slots[:1]), part(reference, "reference", work.slots[1:])
        )
        return own + other

    async def _replies(
        self,
        engine: Generator,
        work: Assignment,
        messages: list[Message],
        prompt: Prompt,
        seeds: list[int],
    ) -> list[Trajectory]:
        if isinstance(engine, ReadsTasks):
            engine = engine.for_task(work.task, work.split, self._seed_of(work, "task"))
        sampling, unhinted = self._fitted(self._sampling_for(work), prompt.ids), None
        if self._settings.remove_experience and (hints := hints_in(messages)):
            plain = self._prompt(work.task, without(hints, messages))
            unhinted = Unhinted(len(prompt.ids), plain.ids)
        trajectories, shown = [], pictures_in(messages)
        generations = await self._generate(engine, prompt.ids, seeds, sampling, shown)
        for seed, made in zip(seeds, generations, strict=True):
            reply = made.row.tokens[len(prompt.ids) :]
            if made.ending == "stop":
                reply = self._tokenizer.without_stop(reply)
            row = replace(made.row, unhinted=unhinted)
            text = self._tokenizer.completion(prompt.lead, reply)
            trajectories.append(
                Trajectory((row,), text, made.ending, sampling, seed, pictures=shown)
            )
        return trajectories

    async def _episodes(
        self,
        agent: Agent,
        engine: Engine,
        work: Assignment,
        messages: list[Message],
        seeds: list[int],
    ) -> list[Trajectory]:
        sampling, finished = self._sampling_for(work), 0

        async def generate(prompt: Ids, seed: int, pictures: Sequence[MediaItem]) -> Generation:
            fitted = self._fitted(sampling, prompt)
            return (await self._generate(engine, prompt, [seed], fitted, pictures))[0]

        async def play(seed: int) -> Trajectory:
            nonlocal finished
            loop = Loop(agent, work.task, messages, generate, sampling)
            # One seed for the group's environments, so that its episodes can be compared.
            trajectory = await loop.run(seed, self._seed_of(work, "environment") >> 32)
            finished, self.finished_early = finished + 1, self.finished_early + 1
            return trajectory

        tasks = [asyncio.create_task(play(seed)) for seed in seeds]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self.finished_early -= finished

    async def _generate(
        self,
        engine: Generator,
        prompt: Ids,
        seeds: Sequence[int],
        sampling: Sampling,
        pictures: Sequence[MediaItem],
    ) -> list[Generation]:
        self.generating += len(seeds)
        try:
            return await engine.generate(prompt, seeds, sampling, pictures)
        finally:
            self.generating -= len(seeds)

    def _prompt(self, task: Task, messages: list[Message]) -> Prompt:
        (messages, prefill), tools = split_prefill(messages), tools_of(task)
        if self._agent is None:
            return self._tokenizer.with_kwargs(kwargs_of(task)).prompt(messages, tools, prefill)
        chat = self._agent.chat.with_kwargs(kwargs_of(task))
        return chat.opening(messages, tools or self._agent.toolbox.schemas, prefill)

    def _checked_prompt(self, task: Task, messages: list[Message]) -> Prompt:
        try:
            prompt = self._prompt(task, messages)
        except DataError as error:
            raise UnusableTaskError(f"bad_prompt: {error}") from error
        limit, room = self._settings.max_prompt_tokens, self._fitted(self._sampling, prompt.ids)
        if (limit and len(prompt.ids) > limit) or room.max_new_tokens < 1:
            raise UnusableTaskError("prompt_too_long")
        if not len(prompt.ids):
            raise UnusableTaskError("bad_prompt: it has no tokens")
        return prompt

    def _sampling_for(self, work: Assignment) -> Sampling:
        if work.split == "eval" and self._settings.eval_temperature is not None:
            return replace(self._sampling, temperature=self._settings.eval_temperature)
        return self._sampling

    def _fitted(self, sampling: Sampling, prompt: Ids) -> Sampling:
        """Shorten the reply to what the model's context has room for."""
        wanted, context = sampling.max_new_tokens, self._tokenizer.context_length
        return replace(
            sampling, max_new_tokens=min(wanted, context - len(prompt)) if context else wanted
        )

    def _seed_of(self, work: Assignment, slot: int | str) -> int:
        return derive_seed(self._seed, work.split, work.position, work.epoch, slot)


def _sampling(settings: SamplerSettings, tokenizer: Tokenizer) -> Sampling:
    stops = set(tokenizer.eos_token_ids)
    for token in settings.stop_tokens:
        if (token_id := tokenizer.token_id(token)) is None:
            raise ConfigError(f"sampler.stop_tokens: {token!r} is not one token of this model.")
        stops.add(token_id)
    shared = settings.model_dump(include={field.name for field in fields(Sampling)})
    return Sampling(**shared, stop_token_ids=tuple(sorted(stops)))

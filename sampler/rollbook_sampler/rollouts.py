"""Turning an assigned task into trajectories."""

import asyncio
from dataclasses import fields, replace

from rollbook_core.errors import ConfigError, DataError
from rollbook_core.records import Ids, Origin, Sampling, Trajectory, derive_seed
from rollbook_core.tokenizer import Tokenizer
from rollbook_sampler.engines import Engine
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage.sampling import Assignment


class UnusableTaskError(Exception):
    """No rollout of this task can ever succeed. The message is the stored reason."""


class Rollouts:
    def __init__(
        self, tokenizer: Tokenizer, settings: SamplerSettings, system_prompt: str | None, seed: int
    ) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._system_prompt, self._seed = system_prompt, seed
        self._sampling = _sampling(settings, tokenizer)

    async def sample(
        self, work: Assignment, policy: Engine, reference: Engine | None
    ) -> list[Trajectory]:
        """Sample a group. With a reference, a training group is one rollout from each engine."""
        prompt = self._encode(work)
        if reference is None or work.split == "eval":
            return await self._generate(policy, "policy", prompt, work, work.slots)
        own, other = await asyncio.gather(
            self._generate(policy, "policy", prompt, work, work.slots[:1]),
            self._generate(reference, "reference", prompt, work, work.slots[1:]),
        )
        return own + other

    def _encode(self, work: Assignment) -> Ids:
        try:
            prompt = self._tokenizer.encode_prompt(work.task.prompt, self._system_prompt)
        except DataError as error:
            raise UnusableTaskError(f"bad_prompt: {error}") from error
        limit = self._settings.max_prompt_tokens
        if (limit and len(prompt) > limit) or self._room_after(prompt) < 1:
            raise UnusableTaskError("prompt_too_long")
        if not len(prompt):
            raise UnusableTaskError("bad_prompt: it has no tokens")
        return prompt

    def _room_after(self, prompt: Ids) -> int:
        wanted, context = self._settings.max_new_tokens, self._tokenizer.context_length
        return min(wanted, context - len(prompt)) if context else wanted

    async def _generate(
        self, engine: Engine, origin: Origin, prompt: Ids, work: Assignment, slots: range
    ) -> list[Trajectory]:
        sampling = replace(self._sampling, max_new_tokens=self._room_after(prompt))
        if work.split == "eval" and self._settings.eval_temperature is not None:
            sampling = replace(sampling, temperature=self._settings.eval_temperature)
        # From the task's place in the data, so that sampling it again gives the same rollouts.
        seeds = [derive_seed(self._seed, work.split, work.position, work.epoch, s) for s in slots]
        trajectories = []
        for seed, made in zip(seeds, await engine.generate(prompt, seeds, sampling), strict=True):
            reply = made.row.tokens[len(prompt) : -1 if made.ending == "stop" else None]
            text = self._tokenizer.decode(reply)
            trajectories.append(Trajectory((made.row,), text, made.ending, sampling, seed, origin))
        return trajectories


def _sampling(settings: SamplerSettings, tokenizer: Tokenizer) -> Sampling:
    stops = set(tokenizer.eos_token_ids)
    for token in settings.stop_tokens:
        if (token_id := tokenizer.token_id(token)) is None:
            raise ConfigError(f"sampler.stop_tokens: {token!r} is not one token of this model.")
        stops.add(token_id)
    shared = settings.model_dump(include={field.name for field in fields(Sampling)})
    return Sampling(**shared, stop_token_ids=tuple(sorted(stops)))

"""Offering episodes to external agents, and answering their requests until each is over."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Self

from rollbook_core.errors import UnreachableError
from rollbook_core.models.conversations import tools_of
from rollbook_core.models.grammar import Grammar
from rollbook_core.models.vision.media_tags import pictures_in
from rollbook_core.types import Ids, MediaItem, Sampling, Trajectory, derive_seed
from rollbook_sampler.engines import Engine, Generation, UnusableTaskError
from rollbook_sampler.job import SamplerJob
from rollbook_sampler.rollouts.agent.agent import Agent
from rollbook_sampler.rollouts.agent.rollouts import AgentRollouts
from rollbook_sampler.rollouts.external.assembly import assemble
from rollbook_sampler.rollouts.external.replies import ChatResponder, RefusedError
from rollbook_sampler.rollouts.prompting import Prompting
from rollbook_storage.queues.external import ExchangeKey
from rollbook_storage.queues.external.sampler_side import EpisodeHost, PendingWork
from rollbook_storage.queues.leases import Lease
from rollbook_storage.queues.sampling import Assignment
from rollbook_storage.store import Run

_DRAFT_SECONDS = 0.05  # between two writes of the replies that agents are streaming


@dataclass
class _HostedGroup:
    """A leased group. Each look at the store is passed to it through its queue."""

    agent: Agent
    engine: Engine
    work: Assignment
    seeds: dict[int, int]  # by episode
    outlooks: asyncio.Queue[PendingWork] = field(default_factory=asyncio.Queue)


class ExternalRollouts(AgentRollouts):
    waits_for = "outside agents"
    host: EpisodeHost

    def __init__(self, prompting: Prompting, agent: Agent) -> None:
        super().__init__(prompting, agent)
        self._hosted: dict[Lease, _HostedGroup] = {}
        self._streams: dict[ExchangeKey, ChatResponder] = {}
        self._drafting: asyncio.Task[None] | None = None

    @classmethod
    def applies(cls, job: SamplerJob) -> bool:
        return job.settings.outside_agents

    @classmethod
    async def open(cls, stack: AsyncExitStack, run: Run, job: SamplerJob) -> Self:
        rollouts = await super().open(stack, run, job)
        rollouts.host = EpisodeHost(run, job.settings.episode_timeout, job.settings.turns)
        return rollouts

    async def poll(self) -> None:
        """Look at the store once for all groups."""
        if self._drafting and self._drafting.done():
            self._drafting.result()
        if hosted := dict(self._hosted):
            outlook = await asyncio.to_thread(self.host.poll, hosted)
            for group in hosted.values():
                group.outlooks.put_nowait(outlook)

    async def after_submit(self) -> None:
        await asyncio.to_thread(self.host.sweep)

    async def sample(self, work: Assignment, engine: Engine) -> list[Trajectory]:
        agent, messages, prompt = self._opening(work.task)
        seeds = [self._prompting.seed(work, slot) for slot in work.slots]
        task_pictures = pictures_in(messages)
        if any(picture.times for picture in task_pictures):
            raise UnusableTaskError("bad_prompt: a chat request cannot hold a video")
        if not (ids := await asyncio.to_thread(self.host.offer, work.lease, work.slots)):
            return []
        group = _HostedGroup(agent, engine, work, dict(zip(ids, seeds, strict=True)))
        self._hosted[work.lease] = group
        try:
            is_held = await self._serve(group)
        finally:
            del self._hosted[work.lease]
        if not is_held:
            return []  # the store would refuse them
        sampling = self._prompting.sampling(work)
        trajectories = []
        for episode_id, seed in group.seeds.items():
            transcript = await asyncio.to_thread(self.host.transcript, episode_id)
            trajectories.append(assemble(transcript, prompt.ids, task_pictures, sampling, seed))
        return trajectories

    async def _serve(self, group: _HostedGroup) -> bool:
        """Answer requests until every episode is over. Return False if the lease is lost first."""
        replying: dict[ExchangeKey, asyncio.Task[None]] = {}
        try:
            while group.work.lease in (outlook := await group.outlooks.get()).held:
                if outlook.under_way.isdisjoint(group.seeds):
                    return True
                for key in [key for key, task in replying.items() if task.done()]:
                    replying.pop(key).result()
                for key in outlook.unanswered:
                    if key[0] in group.seeds and key not in replying:
                        replying[key] = asyncio.create_task(self._answer(group, key))
            return False
        finally:
            for task in replying.values():
                task.cancel()
            await asyncio.gather(*replying.values(), return_exceptions=True)

    async def _answer(self, group: _HostedGroup, key: ExchangeKey) -> None:
        episode_id, number = key
        if (request := await asyncio.to_thread(self.host.request, key)) is None:
            return
        seed = derive_seed(group.seeds[episode_id], number)

        async def generate(
            prompt: Ids,
            sampling: Sampling,
            pictures: Sequence[MediaItem],
            grammar: Grammar | None,
            on_token: Callable[[int], None],
        ) -> Generation:
            fitted = self._prompting.fitted(sampling, prompt)
            with self.occupancy.generation(1):
                return await group.engine.reply(prompt, seed, fitted, pictures, grammar, on_token)

        past = (await asyncio.to_thread(self.host.transcript, episode_id)).exchanges
        responder = ChatResponder(
            group.agent, self._prompting.sampling(group.work), generate, tools_of(group.work.task)
        )
        if request.get("stream"):
            self._streams[key] = responder
            if self._drafting is None or self._drafting.done():
                self._drafting = asyncio.create_task(self._store_drafts())
        try:
            reply, record = await responder.reply(request, number, past)
        except RefusedError as refusal:
            reply, record = refusal.reply, None
        finally:
            self._streams.pop(key, None)
        await asyncio.to_thread(self.host.answer, group.work.lease, key, reply, record)

    async def _store_drafts(self) -> None:
        """One transaction serves every stream. A draft that is lost only delays its text."""
        while self._streams:
            await asyncio.sleep(_DRAFT_SECONDS)
            drafts = {key: draft for key, each in self._streams.items() if (draft := each.draft())}
            if drafts:
                with suppress(UnreachableError):
                    await asyncio.to_thread(self.host.store_drafts, drafts)

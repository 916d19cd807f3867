"""Pairs, for XPO and DPO: one rollout from the policy and one from the reference model."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Self

from rollbook_core.types import Trajectory
from rollbook_sampler.engines import Engine
from rollbook_sampler.job import SamplerJob
from rollbook_sampler.rollouts.base import Rollouts
from rollbook_storage.queues.sampling import Assignment
from rollbook_storage.store import Run


class PairRollouts(Rollouts):
    def __init__(self, inner: Rollouts, reference: Engine) -> None:
        super().__init__(group_size=2)
        self._inner, self._reference, self.occupancy = inner, reference, inner.occupancy

    @classmethod
    def applies(cls, job: SamplerJob) -> bool:
        return job.reference is not None

    @classmethod
    async def open(cls, stack: AsyncExitStack, run: Run, job: SamplerJob) -> Self:
        from rollbook_sampler.rollouts.registry import open_rollouts  # which imports this file

        assert job.reference is not None
        inner = await open_rollouts(stack, run, replace(job, reference=None))
        return cls(inner, await job.start_engine(stack, job.reference, run.media.get))

    async def sample(self, work: Assignment, engine: Engine) -> list[Trajectory]:
        if work.split == "eval":
            return await self._inner.sample(work, engine)
        own, other = await asyncio.gather(
            self._inner.sample(replace(work, slots=work.slots[:1]), engine),
            self._inner.sample(replace(work, slots=work.slots[1:]), self._reference),
        )
        return own + [replace(each, origin="reference") for each in other]

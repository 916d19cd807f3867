"""The registry of the kinds of rollout. A job gets the first that applies to it."""

from contextlib import AsyncExitStack

from rollbook_sampler.job import SamplerJob
from rollbook_sampler.rollouts.agent.rollouts import AgentRollouts
from rollbook_sampler.rollouts.base import Rollouts
from rollbook_sampler.rollouts.external.rollouts import ExternalRollouts
from rollbook_sampler.rollouts.pair import PairRollouts
from rollbook_sampler.rollouts.single import SingleTurnRollouts
from rollbook_storage.store import Run

KINDS: list[type[Rollouts]] = [PairRollouts, ExternalRollouts, AgentRollouts, SingleTurnRollouts]


async def open_rollouts(stack: AsyncExitStack, run: Run, job: SamplerJob) -> Rollouts:
    kind = next(kind for kind in KINDS if kind.applies(job))
    return await kind.open(stack, run, job)

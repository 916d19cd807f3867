"""What every registered kind of rollout must do. A new one needs a job in `JOBS`."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import numpy as np
import pytest

from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Task
from rollbook_sampler.engines import UnusableTaskError
from rollbook_sampler.job import SamplerJob
from rollbook_sampler.rollouts.registry import KINDS, open_rollouts
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage.queues.sampling import Assignment
from rollbook_storage.queues.tasks import TaskOrder
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.models import load, reference_chosen

AGENT = {"tools": [f"{__file__}:double"], "tool_call_parser": "pythonic", "max_turns": 2}
JOBS = {
    "SingleTurnRollouts": ({}, False),
    "AgentRollouts": (AGENT, False),
    "PairRollouts": ({}, True),
    "ExternalRollouts": ({"outside_agents": True}, False),
}
# Its groups wait for a program to play them, as in tests/service/api/test_episodes.py.
SELF_PLAYED = [kind for kind in KINDS if kind.__name__ != "ExternalRollouts"]


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


@pytest.fixture
def with_rollouts(tiny_model, tmp_path):
    async def run(kind, scenario):
        options, has_reference = JOBS[kind.__name__]
        settings = SamplerSettings(max_new_tokens=6, num_generations=3, **options)
        model = ModelSettings(name=str(tiny_model))
        job = SamplerJob(model, settings, 0, TaskOrder(None), None)
        job = replace(job, reference=model if has_reference else None)
        async with AsyncExitStack() as stack:
            store = stack.enter_context(Store(StoreSettings(), tmp_path, create=True))
            rollouts = await open_rollouts(stack, run := store.ensure_run("run"), job)
            assert type(rollouts) is kind
            engine = await job.start_engine(stack, model, run.media.get)

            async def sample(prompt, position=0, split="train"):
                slots = range(rollouts.group_size if split == "train" else 4)
                work = Assignment(None, split, Task("1", prompt), position, 0, slots)
                return await rollouts.sample(work, engine)

            return await scenario(rollouts, sample)

    return lambda kind, scenario: asyncio.run(run(kind, scenario))


def tokens(group):
    return [row.tokens.tolist() for trajectory in group for row in trajectory.rows]


@pytest.mark.parametrize("kind", SELF_PLAYED)
def test_a_group_is_whole_seeded_and_has_the_models_logprobs(kind, with_rollouts, tiny_model):
    async def scenario(rollouts, sample):
        group, again, other = [await sample("Go", position) for position in (0, 0, 1)]
        assert len({trajectory.seed for trajectory in group}) == len(group) == rollouts.group_size
        assert tokens(group) == tokens(again) != tokens(other)
        held_out = await sample("Go", split="eval")
        assert len({(*row,) for row in tokens(held_out)}) == 4
        assert {trajectory.origin for trajectory in held_out} == {"policy"}
        assert (rollouts.occupancy.generating, rollouts.occupancy.finished_early) == (0, 0)
        return group

    for trajectory in with_rollouts(kind, scenario):
        row = trajectory.rows[0]
        span = row.spans[0]
        expected = reference_chosen(
            load(tiny_model), row.tokens[: span.stop], span.start, trajectory.sampling
        )
        np.testing.assert_allclose(span.logprobs, expected.detach(), atol=2e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_beyond_the_context_is_refused_with_a_reason(kind, with_rollouts):
    async def scenario(rollouts, sample):
        with pytest.raises(UnusableTaskError, match="prompt_too_long"):
            await sample("far too long " * 5000)
        await rollouts.poll()

    with_rollouts(kind, scenario)

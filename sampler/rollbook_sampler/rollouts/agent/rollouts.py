"""Episodes that the sampler plays itself, all of a group's side by side."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Self

from rollbook_core.models.conversations import kwargs_of, split_prefill, tools_of
from rollbook_core.models.tokenizer import Prompt
from rollbook_core.models.vision.preparer import Preparer
from rollbook_core.types import Ids, MediaItem, Message, Task, Trajectory
from rollbook_sampler.engines import Engine, Generation
from rollbook_sampler.job import SamplerJob
from rollbook_sampler.rollouts.agent.agent import Agent, open_agent
from rollbook_sampler.rollouts.agent.loop import AgentLoop
from rollbook_sampler.rollouts.base import Rollouts
from rollbook_sampler.rollouts.prompting import Prompting
from rollbook_storage.queues.sampling import Assignment
from rollbook_storage.store import Run


class AgentRollouts(Rollouts):
    def __init__(self, prompting: Prompting, agent: Agent) -> None:
        super().__init__(prompting.settings.num_generations)
        self._prompting, self._agent = prompting, agent

    @classmethod
    def applies(cls, job: SamplerJob) -> bool:
        return job.settings.is_multi_turn

    @classmethod
    async def open(cls, stack: AsyncExitStack, run: Run, job: SamplerJob) -> Self:
        prompting = Prompting.for_job(job)
        family = prompting.tokenizer.family
        preparer = Preparer(family, job.model, run.media.put) if family else None
        agent = open_agent(job.settings, prompting.tokenizer, preparer)
        return cls(prompting, await stack.enter_async_context(agent))

    async def sample(self, work: Assignment, engine: Engine) -> list[Trajectory]:
        prompting, finished = self._prompting, 0
        agent, messages, _ = self._opening(work.task)
        sampling, hint = prompting.sampling(work), prompting.teacher_hint(work)
        # One seed for the group's environments, so that its episodes can be compared.
        environment_seed = prompting.seed(work, "environment") >> 32

        async def generate(prompt: Ids, seed: int, pictures: Sequence[MediaItem]) -> Generation:
            fitted = prompting.fitted(sampling, prompt)
            return (await self._generate(engine, prompt, [seed], fitted, pictures))[0]

        async def play(slot: int) -> Trajectory:
            nonlocal finished
            loop = AgentLoop(agent, work.task, messages, generate, sampling, hint)
            trajectory = await loop.run(prompting.seed(work, slot), environment_seed)
            finished += 1
            self.occupancy.finished_early += 1
            return trajectory

        episodes = [asyncio.create_task(play(slot)) for slot in work.slots]
        try:
            return await asyncio.gather(*episodes)
        finally:
            for episode in episodes:
                episode.cancel()
            await asyncio.gather(*episodes, return_exceptions=True)
            self.occupancy.finished_early -= finished

    def _opening(self, task: Task) -> tuple[Agent, list[Message], Prompt]:
        """Return the agent under the task's template variables, its messages and its prompt."""
        agent = replace(self._agent, chat=self._agent.chat.with_kwargs(kwargs_of(task)))
        messages = self._prompting.messages(task)

        def encode() -> Prompt:
            shown, prefill = split_prefill(messages)
            return agent.chat.opening(shown, tools_of(task) or agent.toolbox.schemas, prefill)

        return agent, messages, self._prompting.checked(encode)

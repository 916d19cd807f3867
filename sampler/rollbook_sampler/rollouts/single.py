"""Single turns: each rollout is one reply to the task's prompt."""

from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Self

from rollbook_core.models.conversations import kwargs_of, split_prefill, tools_of
from rollbook_core.models.tokenizer import Prompt
from rollbook_core.models.vision.media_tags import pictures_in
from rollbook_core.teaching import with_hint
from rollbook_core.types import Message, Opening, Task, Trajectory
from rollbook_sampler.engines import Engine, Generator, ReadsTasks
from rollbook_sampler.job import SamplerJob
from rollbook_sampler.rollouts.base import Rollouts
from rollbook_sampler.rollouts.prompting import Prompting, hints_in, without_hints
from rollbook_storage.queues.sampling import Assignment
from rollbook_storage.store import Run


class SingleTurnRollouts(Rollouts):
    def __init__(self, prompting: Prompting) -> None:
        super().__init__(prompting.settings.num_generations)
        self._prompting, self._tokenizer = prompting, prompting.tokenizer

    @classmethod
    def applies(cls, job: SamplerJob) -> bool:
        return not job.settings.is_multi_turn

    @classmethod
    async def open(cls, stack: AsyncExitStack, run: Run, job: SamplerJob) -> Self:
        return cls(Prompting.for_job(job))

    async def sample(self, work: Assignment, engine: Engine) -> list[Trajectory]:
        prompting, task = self._prompting, work.task
        messages = prompting.messages(task)
        prompt = prompting.checked(lambda: self._encode(task, messages))
        sampling = prompting.fitted(prompting.sampling(work), prompt.ids)
        unhinted = hinted = None
        if hint := prompting.teacher_hint(work):
            hinted = Opening(len(prompt.ids), self._encode(task, with_hint(messages, hint)).ids)
        if prompting.settings.remove_experience and (hints := hints_in(messages)):
            unhinted = Opening(
                len(prompt.ids), self._encode(task, without_hints(hints, messages)).ids
            )
        generator: Generator = engine
        if isinstance(engine, ReadsTasks):
            generator = engine.for_task(task, work.split, prompting.seed(work, "task"))

        seeds = [prompting.seed(work, slot) for slot in work.slots]
        pictures = pictures_in(messages)
        generations = await self._generate(generator, prompt.ids, seeds, sampling, pictures)
        trajectories = []
        for seed, generation in zip(seeds, generations, strict=True):
            reply = generation.row.tokens[len(prompt.ids) :]
            if generation.ending == "stop":
                reply = self._tokenizer.without_stop(reply)
            row = replace(generation.row, unhinted=unhinted, hinted=hinted)
            text = self._tokenizer.completion(prompt.lead, reply)
            trajectories.append(
                Trajectory((row,), text, generation.ending, sampling, seed, pictures=pictures)
            )
        return trajectories

    def _encode(self, task: Task, messages: list[Message]) -> Prompt:
        messages, prefill = split_prefill(messages)
        tokenizer = self._tokenizer.with_kwargs(kwargs_of(task))
        return tokenizer.prompt(messages, tools_of(task), prefill)

"""The sampler: follows the learner's versions, and samples the work that the store admits."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from rollbook_core.data.media import has_media
from rollbook_core.errors import BadBlobError, DataError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.models.vision.preparer import Preparer
from rollbook_core.types import Task, Trajectory
from rollbook_sampler.agreement import CheckedLoader
from rollbook_sampler.engines import Engine, start_engine
from rollbook_sampler.rollouts.agent.agent import open_agent
from rollbook_sampler.rollouts.external.rollouts import ExternalRollouts
from rollbook_sampler.rollouts.group import Rollouts, UnusableTaskError
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage.queues.leases import Lease
from rollbook_storage.queues.sampling import Assignment, SamplingQueue
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TaskOrder
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run
from rollbook_storage.weights import versions


@dataclass(frozen=True)
class SamplerJob:
    model: ModelSettings
    settings: SamplerSettings
    seed: int
    order: TaskOrder
    staleness_budget: StalenessBudget | None  # None: held-out tasks only
    system_prompt: str | None = None
    reference: ModelSettings | None = None  # given: sample pairs, one from this model
    max_logprob_gap: float | None = None
    fit: Callable[[Task], Task] | None = None  # a posted task's pictures to the model
    template_kwargs: Mapping[str, Any] | None = None


class Sampler:
    def __init__(self, run: Run, job: SamplerJob) -> None:
        self._run, self._job = run, job
        self._group_size = 2 if job.reference else job.settings.num_generations
        self._capacity = max(job.settings.max_concurrent_rollouts or 1, self._group_size)
        self._version = self._wanted = 0
        self._was_refused = False  # asking again is then in vain, until there is news
        self._idle_reason: str | None = None
        self._external: ExternalRollouts | None = None
        self._running: dict[asyncio.Task[list[Trajectory]], Assignment] = {}
        self._sleep: asyncio.Task[None] | None = None

    def run(self) -> None:
        asyncio.run(self.serve())

    async def serve(self) -> None:
        async with AsyncExitStack() as stack:
            await self._start(stack)
            while await self._keep_informed():
                await self._store_finished()
                if self._external:
                    await self._external.tend()
                if await self._follow_learner():
                    await self._start_admitted()
                await self._wait()
            await self._store_finished()

    async def _start(self, stack: AsyncExitStack) -> None:
        job = self._job
        self._session = stack.enter_context(WorkerSession(self._run, "sampler"))
        self._session.say("the model to load")
        self._queue = SamplingQueue(self._session, job.staleness_budget, job.order)
        tokenizer = Tokenizer(
            model_folder(job.model),
            trust_remote_code=job.model.trust_remote_code,
            template_kwargs=job.template_kwargs,
        )
        agent = None
        if job.settings.is_multi_turn:
            family = tokenizer.family
            preparer = Preparer(family, job.model, self._run.media.put) if family else None
            agent = await stack.enter_async_context(open_agent(job.settings, tokenizer, preparer))
        if agent and job.settings.outside_agents:
            self._external = ExternalRollouts(self._run, agent, job.system_prompt, job.seed)
        self._rollouts = self._external or Rollouts(
            tokenizer, job.settings, job.system_prompt, job.seed, agent
        )
        self._engine = await self._open_engine(stack, job.model)
        self._reference = await self._open_engine(stack, job.reference) if job.reference else None
        self._loader = CheckedLoader(self._engine, job.model, job.max_logprob_gap)
        stack.push_async_callback(self._cancel_running)

    async def _open_engine(self, stack: AsyncExitStack, model: ModelSettings) -> Engine:
        settings = self._job.settings
        if self._job.reference:
            # Recording a CUDA graph would disturb the other engine's thread.
            shared = {"inf_mem_ratio": settings.inf_mem_ratio / 2, "cuda_graphs": False}
            settings = settings.model_copy(update=shared)
        engine = await start_engine(model_folder(model), model, settings, self._run.media.get)
        stack.push_async_callback(engine.close)
        return engine

    async def _keep_informed(self) -> bool:
        """Look at the store if it has news, and return whether the run goes on."""
        if not self._session.has_news():
            return True
        if await asyncio.to_thread(self._session.should_stop):
            return False
        self._wanted = await asyncio.to_thread(versions.wanted_version, self._run)
        self._was_refused, self._idle_reason = False, None
        return True

    async def _store_finished(self) -> None:
        finished: dict[Lease, list[Trajectory]] = {}
        for task in [task for task in self._running if task.done()]:
            lease = self._running.pop(task).lease
            try:
                finished[lease] = task.result()
            except UnusableTaskError as error:
                await asyncio.to_thread(self._queue.skip, lease, str(error))
        if finished:
            await asyncio.to_thread(self._queue.submit, finished)
            # A group that has killed workers goes only to a sampler that holds no other.
            self._was_refused &= bool(self._running)
            if self._external:
                await asyncio.to_thread(self._external.host.sweep)

    async def _follow_learner(self) -> bool:
        """Load the wanted version if running work allows. Return whether the engine holds it."""
        while self._wanted != self._version:
            if not self._may_switch_to(self._wanted):
                return False
            version = await asyncio.to_thread(versions.pin_wanted_version, self._session)
            if self._may_switch_to(version.number):
                await self._load(version)
            self._wanted = await asyncio.to_thread(versions.wanted_version, self._run)
        return True

    def _may_switch_to(self, version: int) -> bool:
        # An evaluation is of one version, and no rollout may go back to older weights.
        evaluating = any(work.split == "eval" for work in self._running.values())
        in_flight = self._job.settings.update_in_flight and version > self._version
        return not self._running or bool(in_flight and not evaluating)

    async def _load(self, version: versions.Version) -> None:
        with versions.scratch_folder(self._run) as folder:
            weights = await asyncio.to_thread(versions.fetch_weights, self._run, version, folder)
            gap = await self._loader.load(version, weights)
        self._version, self._was_refused = version.number, False
        if gap is not None:
            await asyncio.to_thread(versions.record_gap, self._run, version.number, gap)

    async def _start_admitted(self) -> None:
        seated = sum(len(work.slots) for work in self._running.values())
        free = self._capacity - seated + self._rollouts.finished_early
        # Prompts are cheaper to prefill together than as each place comes free.
        if self._was_refused or free < self._capacity // 4:
            return
        if target := self._job.settings.target_concurrency:
            if (room := target - self._rollouts.generating) <= 0:
                return
            free = min(free, max(room, self._group_size))
        admitted = await asyncio.to_thread(self._queue.claim, self._version, free, self._group_size)
        self._was_refused = not admitted and free >= self._group_size
        for work in admitted:
            self._running[asyncio.create_task(self._sample(work))] = work

    async def _sample(self, work: Assignment) -> list[Trajectory]:
        if self._job.fit and has_media(work.task) and SHOWN not in work.task.columns:
            try:
                work = replace(work, task=await asyncio.to_thread(self._job.fit, work.task))
            except (DataError, BadBlobError) as error:  # or the API has another blob store
                raise UnusableTaskError(f"bad_media: {error}") from error
            await asyncio.to_thread(self._queue.replace_task, work.lease, work.task)
        return await self._rollouts.sample(work, self._engine, self._reference)

    def _waiting_for(self) -> str | None:
        if self._running:
            return "outside agents" if self._external else None
        self._idle_reason = self._idle_reason or self._why_idle()
        return self._idle_reason

    def _why_idle(self) -> str:
        if self._session.is_paused():
            return "the run to be resumed"
        return "tasks, or the learner" if self._job.order.waits else "the learner"

    async def _wait(self) -> None:
        """Sleep until a group finishes or the store changes."""
        await asyncio.to_thread(lambda: self._session.say(self._waiting_for()))
        if self._sleep is None:
            self._sleep = asyncio.create_task(asyncio.to_thread(self._session.sleep))
        await asyncio.wait([self._sleep, *self._running], return_when=asyncio.FIRST_COMPLETED)
        if self._sleep.done():
            sleep, self._sleep = self._sleep, None
            sleep.result()

    async def _cancel_running(self) -> None:
        for task in self._running:
            task.cancel()
        sleeping = [self._sleep] if self._sleep else []
        await asyncio.gather(*self._running, *sleeping, return_exceptions=True)

"""The sampler's loop: follow the learner's versions, and sample the work that the store admits.

Each pass stores the groups that have finished, loads a newer version if there is one, claims as
much new work as fits, and then sleeps until a group finishes or the store changes. Every claimed
group is an asyncio task, so they all share the engine's batch. The store decides how far the
sampler may run ahead of the learner, by refusing claims.
"""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

from rollbook_core.data.media import has_media
from rollbook_core.errors import BadBlobError, DataError
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.types import Trajectory
from rollbook_sampler.agreement import CheckedLoader
from rollbook_sampler.engines import UnusableTaskError
from rollbook_sampler.job import SamplerJob
from rollbook_sampler.rollouts.registry import open_rollouts
from rollbook_storage.queues.leases import Lease
from rollbook_storage.queues.sampling import Assignment, SamplingQueue
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run
from rollbook_storage.weights import versions


class Sampler:
    def __init__(self, run: Run, job: SamplerJob) -> None:
        self._run, self._job = run, job
        self._version = self._wanted_version = 0
        self._was_refused = False  # asking again is then in vain, until there is news
        self._idle_reason: str | None = None
        self._running: dict[asyncio.Task[list[Trajectory]], Assignment] = {}
        self._sleep: asyncio.Task[None] | None = None

    def run(self) -> None:
        asyncio.run(self.serve())

    async def serve(self) -> None:
        async with AsyncExitStack() as stack:
            await self._start(stack)
            while await self._check_store():
                await self._store_finished()
                await self._rollouts.poll()
                if await self._follow_learner():
                    await self._start_admitted()
                await self._wait()
            await self._store_finished()

    async def _start(self, stack: AsyncExitStack) -> None:
        job = self._job
        self._session = stack.enter_context(WorkerSession(self._run, "sampler"))
        self._session.set_waiting_for("the model to load")
        self._queue = SamplingQueue(self._session, job.staleness_budget, job.order)
        self._rollouts = await open_rollouts(stack, self._run, job)
        self._engine = await job.start_engine(stack, job.model, self._run.media.get)
        self._loader = CheckedLoader(self._engine, job.model, job.max_logprob_gap)
        stack.push_async_callback(self._cancel_running)

    async def _check_store(self) -> bool:
        """Look at the store if it has news, and return whether the run goes on."""
        if not self._session.should_poll():
            return True
        if await asyncio.to_thread(self._session.should_stop):
            return False
        self._wanted_version = await asyncio.to_thread(versions.wanted_version, self._run)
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
            if not self._running:
                self._was_refused = False
            await self._rollouts.after_submit()

    async def _follow_learner(self) -> bool:
        """Load the wanted version if running work allows. Return whether the engine holds it."""
        while self._wanted_version != self._version:
            if not self._may_switch_to(self._wanted_version):
                return False
            version = await asyncio.to_thread(versions.pin_wanted_version, self._session)
            if self._may_switch_to(version.number):
                await self._load(version)
            self._wanted_version = await asyncio.to_thread(versions.wanted_version, self._run)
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
        settings, group_size = self._job.settings, self._rollouts.group_size
        occupancy = self._rollouts.occupancy
        capacity = max(settings.max_concurrent_rollouts or 1, group_size)
        in_flight = sum(len(work.slots) for work in self._running.values())
        free = capacity - in_flight + occupancy.finished_early
        # Prompts are cheaper to prefill together than as each place comes free.
        if self._was_refused or free < capacity // 4:
            return
        if settings.target_concurrency:
            if (room := settings.target_concurrency - occupancy.generating) <= 0:
                return
            free = min(free, max(room, group_size))
        admitted = await asyncio.to_thread(self._queue.claim, self._version, free, group_size)
        self._was_refused = not admitted and free >= group_size
        for work in admitted:
            self._running[asyncio.create_task(self._sample(work))] = work

    async def _sample(self, work: Assignment) -> list[Trajectory]:
        return await self._rollouts.sample(await self._with_fitted_media(work), self._engine)

    async def _with_fitted_media(self, work: Assignment) -> Assignment:
        """A posted task's files are fitted to the model by the first sampler that gets it."""
        if not self._job.fit_media or not has_media(work.task) or SHOWN in work.task.columns:
            return work
        try:
            task = await asyncio.to_thread(self._job.fit_media, work.task)
        except (DataError, BadBlobError) as error:  # or the API has another blob store
            raise UnusableTaskError(f"bad_media: {error}") from error
        await asyncio.to_thread(self._queue.replace_task, work.lease, task)
        return replace(work, task=task)

    def _waiting_for(self) -> str | None:
        if self._running:
            return self._rollouts.waits_for
        self._idle_reason = self._idle_reason or self._why_idle()
        return self._idle_reason

    def _why_idle(self) -> str:
        if self._session.is_paused():
            return "the run to be resumed"
        return "tasks, or the learner" if self._job.order.waits_for_tasks else "the learner"

    async def _wait(self) -> None:
        """Sleep until a group finishes or the store changes."""
        await asyncio.to_thread(lambda: self._session.set_waiting_for(self._waiting_for()))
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

"""The sampler's loop: follow the learner's versions, and sample the work that the store admits.

Each pass stores the groups that have finished, loads a newer version if one has been fetched,
claims as much new work as fits, and then sleeps until a group or a fetch ends or the store changes.
Every claimed group is an asyncio task, so they all share the engine's batch. The store decides how
far the sampler may run ahead of the learner, by refusing claims.

A sampler that takes turns with the learner keeps the GPU until the learner asks for it. It then
finishes what it has begun, and its engines sleep until the learner's step is over.
"""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

from rollbook_core.data.media import has_media
from rollbook_core.errors import BadBlobError, DataError
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.types import Trajectory
from rollbook_sampler.agreement import ProbeCheck
from rollbook_sampler.engines import UnusableTaskError
from rollbook_sampler.follower import VersionFollower
from rollbook_sampler.job import SamplerJob, start_weights
from rollbook_sampler.rollouts.registry import open_rollouts
from rollbook_storage.queues.leases import Lease
from rollbook_storage.queues.sampling import Assignment, SamplingQueue
from rollbook_storage.runs.turns import Turns
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run


class Sampler:
    def __init__(self, run: Run, job: SamplerJob) -> None:
        self._run, self._job = run, job
        self._was_refused = False  # asking again is then in vain, until there is news
        self._is_draining = False  # so that it may switch to a version that it has fetched
        self._turns: Turns | None = None
        self._learner_waits = False  # for its turn
        self._idle_reason: str | None = None
        self._running: dict[asyncio.Task[list[Trajectory]], Assignment] = {}
        self._sleep: asyncio.Task[None] | None = None

    def run(self) -> None:
        asyncio.run(self.serve())

    async def serve(self) -> None:
        async with AsyncExitStack() as stack:
            if not await self._start(stack):
                return
            while await self._check_store():
                await self._store_finished()
                await self._rollouts.poll()
                if self._learner_waits and not self._running and not await self._give_way():
                    break
                if await self._follow_learner() and not self._learner_waits:
                    await self._start_admitted()
                await self._wait()
            await self._store_finished()

    async def _start(self, stack: AsyncExitStack) -> bool:
        """Return False if the run is stopped first."""
        job = self._job
        self._session = stack.enter_context(WorkerSession(self._run, "sampler"))
        if job.turn_times:
            self._turns = stack.enter_context(Turns(self._session, "sampler", job.turn_times))
            if not await asyncio.to_thread(self._turns.take):
                return False
        self._session.set_waiting_for("the model to load")
        self._queue = SamplingQueue(self._session, job.staleness_budget, job.order)
        self._rollouts = await open_rollouts(stack, self._run, job)
        self._engine = await job.start_engine(stack, job.model, self._run.media.get)
        probes = ProbeCheck(self._engine, job.model, job.max_logprob_gap)
        self._versions = VersionFollower(
            self._session, self._engine, probes, start_weights(job.model)
        )
        stack.push_async_callback(self._versions.close)
        stack.push_async_callback(self._cancel_running)
        return True

    async def _check_store(self) -> bool:
        """Look at the store if it has news, and return whether the run goes on."""
        if not self._session.should_poll():
            return True
        if await asyncio.to_thread(self._session.should_stop):
            return False
        await self._versions.refresh()
        if self._turns:
            self._learner_waits = await asyncio.to_thread(self._turns.is_wanted)
        self._was_refused, self._idle_reason = False, None
        return True

    async def _give_way(self) -> bool:
        """Sleep through the learner's turn, and return whether the run goes on."""
        assert self._turns is not None
        for engine in self._job.engines:
            await engine.sleep()
        await asyncio.to_thread(self._turns.give_back)
        if not await asyncio.to_thread(self._turns.take):
            return False
        for engine in self._job.engines:
            await engine.wake()
        self._learner_waits = self._was_refused = False
        await self._versions.refresh()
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
        """Move towards the wanted version, and return whether new work may start meanwhile."""
        versions, before = self._versions, self._versions.held
        self._is_draining = not await versions.advance(self._may_switch_to)
        if versions.held != before:
            self._was_refused = False
        return versions.is_current or (not self._is_draining and self._swaps_to(versions.wanted))

    def _may_switch_to(self, version: int) -> bool:
        return not self._running or self._swaps_to(version)

    def _swaps_to(self, version: int) -> bool:
        """Whether the engine may change to a version under running work."""
        # An evaluation is of one version, and no rollout may go back to older weights.
        evaluating = any(work.split == "eval" for work in self._running.values())
        in_flight = self._job.settings.update_in_flight and version > self._versions.held
        return bool(in_flight and not evaluating)

    async def _start_admitted(self) -> None:
        settings, group_size = self._job.settings, self._rollouts.group_size
        occupancy = self._rollouts.occupancy
        eval_size = settings.num_generations_eval
        largest = max(group_size, eval_size)
        capacity = max(settings.max_concurrent_rollouts or 1, largest)
        in_flight = sum(len(work.slots) for work in self._running.values())
        free = capacity - in_flight + occupancy.finished_early
        # Prompts are cheaper to prefill together than as each place comes free.
        if self._was_refused or free < capacity // 4:
            return
        if settings.target_concurrency:
            if (room := settings.target_concurrency - occupancy.generating) <= 0:
                return
            free = min(free, max(room, largest))
        admitted = await asyncio.to_thread(
            self._queue.claim, self._versions.held, free, group_size, eval_size
        )
        self._was_refused = not admitted and free >= largest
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
        if self._versions.fetching:
            return None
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
        awaited: list[asyncio.Task[object]] = [self._sleep, *self._running]
        # A version that is fetched already waits for running work to end.
        if (fetching := self._versions.fetching) and not self._is_draining:
            awaited.append(fetching)
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        if self._sleep.done():
            sleep, self._sleep = self._sleep, None
            sleep.result()

    async def _cancel_running(self) -> None:
        for task in self._running:
            task.cancel()
        sleeping = [self._sleep] if self._sleep else []
        await asyncio.gather(*self._running, *sleeping, return_exceptions=True)

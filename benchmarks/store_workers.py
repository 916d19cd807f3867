"""Workers without a model, on the real store: what the two store benchmarks drive.

A sampler is the real `Sampler` with a sleep in place of its engine. The rewarder and the learner
make their real loops' calls, and compute nothing.
"""

import asyncio
import gc
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np

from benchmarks.store_meter import Meter, Reading
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Probe, Row, Sampling, Score, Span, Task, Trajectory, Verdict
from rollbook_sampler.follower import VersionFollower
from rollbook_sampler.job import SamplerJob
from rollbook_sampler.rollouts.base import Rollouts
from rollbook_sampler.settings import SamplerSettings
from rollbook_sampler.worker import Sampler
from rollbook_storage.queues.groups import Group
from rollbook_storage.queues.sampling import Assignment, SamplingQueue
from rollbook_storage.queues.scoring import ScoringQueue
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from rollbook_storage.queues.training import Publication, StepResult, TrainingQueue
from rollbook_storage.runs.lifecycle import Lifecycle
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store
from rollbook_storage.weights import versions
from rollbook_storage.weights.keeping import Retention

GROUP, PROMPT_TOKENS, COMPLETION_TOKENS, TASKS = 8, 100, 1000, 20_000
ORDER = TaskOrder(seed=0)
_GROUPS_PER_SCORING = 64  # the default of `rewarder.max_groups`
_STAGES = {
    SamplingQueue: ("claim", "submit"),
    ScoringQueue: ("claim", "submit"),
    TrainingQueue: (
        "scored_groups",
        "store_advantages",
        "next_batch",
        "commit",
        "publish",
        "clean_up",
    ),
    WorkerSession: ("should_stop", "is_paused", "set_waiting_for"),
    versions: ("wanted_version", "pin_wanted_version", "record_gap"),
}


@dataclass(frozen=True)
class Load:
    samplers: int
    processes: int  # that the samplers share
    rollouts: int  # in flight in each sampler
    groups_per_step: int
    # Trajectories a second that the samplers would finish if they never waited for the store, in
    # each of the measurement's phases. Without any, there is one phase and sampling takes no time.
    offered: tuple[float, ...] = ()
    warm_up: float = 3  # seconds at the start of each phase
    seconds: float = 30  # that are measured after them

    def end_of(self, start: float, length: float) -> float:
        """Return when a rollout ends, in seconds into the phases. A usual one has length 1."""
        times = (self.warm_up + self.seconds) * np.arange(len(self.offered) + 1)
        speeds = np.array(self.offered) / (self.samplers * self.rollouts)
        progress = np.cumsum([0, *(speeds * np.diff(times))])
        return float(
            np.interp(np.interp(start, times, progress) + length, progress, times, right=1e6)
        )

    @property
    def staleness_budget(self) -> StalenessBudget:
        return StalenessBudget(self.groups_per_step, max_staleness=2, max_steps=10**9)


@contextmanager
def open_run(url: str, name: str, folder: Path) -> Iterator[Run]:
    """Yield the run, with its tasks, through a connection pool of its own."""
    with Store(StoreSettings(database_url=url), folder, create=True, retries=True) as store:
        yield store.ensure_run(name)


def add_tasks(run: Run) -> None:
    content = (Task(str(i), f"{i}: {'Find the value of x. ' * 20}", str(i)) for i in range(TASKS))
    add_dataset(run, "train", "generated", "digest", content, ORDER)


@cache
def made_up(tokens: int = COMPLETION_TOKENS) -> list[Trajectory]:
    """Uniform ids and log-probs, and four characters a token of words that follow Zipf's law."""
    draw, letters = np.random.default_rng(0), list("etaoinshrdlucmfwypvbgk")
    words = np.array(["".join(draw.choice(letters, draw.integers(2, 9))) for _ in range(5000)])
    odds = 1 / np.arange(1, len(words) + 1)

    def one(seed: int) -> Trajectory:
        ids = draw.integers(150_000, size=PROMPT_TOKENS + tokens, dtype=np.int32)
        span = Span(PROMPT_TOKENS, 0, -draw.exponential(size=tokens).astype(np.float32))
        text = " ".join(draw.choice(words, 2 * tokens, p=odds / odds.sum()))[: 4 * tokens]
        return Trajectory((Row(ids, (span,)),), text, "stop", Sampling(tokens), seed)

    return [one(seed) for seed in range(8 * GROUP)]


def drive(url: str, name: str, folder: Path, load: Load) -> list[Reading]:
    """Start the workers on a run, and return a reading for each phase."""
    made_up()
    gc.freeze()  # or each process's collector would go through all that it inherits
    fork, meter = multiprocessing.get_context("fork"), Meter(url)

    def process(work: Callable[[Run, Load], None], threads: int) -> None:
        def thread(_: int) -> None:
            with open_run(url, name, folder) as run:
                work(run, load)

        meter.running.wait()
        with meter.timing(_STAGES), ThreadPoolExecutor(threads) as pool:
            list(pool.map(thread, range(threads)))

    def sample(run: Run, load: Load) -> None:
        _SleepingSampler(run, load, meter).run()

    shares = [len(each) for each in np.array_split(range(load.samplers), load.processes)]
    jobs = [(_learn, 1), (_score, 1), *((sample, share) for share in shares if share)]
    processes = [fork.Process(target=process, args=job, daemon=True) for job in jobs]
    for each in processes:  # before this process has connections or threads for them to inherit
        each.start()
    with open_run(url, name, folder) as run, WorkerSession(run, "driver") as driver:
        add_tasks(run)
        lifecycle = Lifecycle(driver)
        lifecycle.become_driver()
        lifecycle.roll_back()
        lifecycle.set_status("running")
        try:
            meter.wait_until_busy(run, load.samplers)
            for _ in load.offered or [None]:
                meter.watch(run, processes, load.warm_up, load.seconds)
        finally:
            lifecycle.set_status("stopped")
    return meter.readings(processes)


class _NoRollouts(Rollouts):
    """The sampler below makes its own."""

    applies = open = sample = cast(Any, None)


class _NoEngine:
    """It takes any version, passes its checks, and has a token at once."""

    takes_patches = False

    def __init__(self, draw: np.random.Generator) -> None:
        self._draw = draw

    @property
    def sampled_tokens(self) -> int:
        return time.monotonic_ns()

    async def update(self, *_: object) -> None:
        pass

    async def differing(self, _: object) -> list[str]:
        return []

    async def gap(self, *_: object) -> float:
        return 1e-6 * self._draw.random()


class _SleepingSampler(Sampler):
    def __init__(self, run: Run, load: Load, meter: Meter) -> None:
        settings = SamplerSettings(
            num_generations=GROUP, max_concurrent_rollouts=load.rollouts, update_in_flight=True
        )
        super().__init__(
            run, SamplerJob(ModelSettings(name="none"), settings, 0, ORDER, load.staleness_budget)
        )
        self._offer, self._meter, self._is_warm = load, meter, False

    async def _start(self, stack: AsyncExitStack) -> bool:
        self._session = stack.enter_context(WorkerSession(self._run, "sampler"))
        self._queue = SamplingQueue(self._session, self._job.staleness_budget, ORDER)
        self._draw = np.random.default_rng(self._session.id)
        self._rollouts = _NoRollouts(GROUP)
        engine = cast(Any, _NoEngine(self._draw))
        self._versions = VersionFollower(self._session, engine, engine, None)
        self._begun = asyncio.create_task(asyncio.to_thread(self._meter.all_busy.wait))
        stack.push_async_callback(self._versions.close)
        stack.push_async_callback(self._cancel_running)
        return True

    async def _sample(self, work: Assignment) -> list[Trajectory]:
        version, first = self._versions.held, GROUP * (work.lease.group_id % 8)
        if self._offer.offered and self._is_warm:
            await self._generate()
        self._is_warm = True  # by one group that is submitted at once
        return [_sampled_by(version, made_up()[first + slot]) for slot in work.slots]

    async def _generate(self) -> None:
        length = self._draw.uniform(0.5, 1.5)
        if not self._begun.done():
            await asyncio.shield(self._begun)
            length *= self._draw.random()  # as if under way already, so that the load is steady
        now = self._meter.clock()
        await asyncio.sleep(self._offer.end_of(now, length) - now)


def _sampled_by(version: int, trajectory: Trajectory) -> Trajectory:
    [row] = trajectory.rows
    spans = (replace(row.spans[0], version=version),)
    return replace(trajectory, rows=(Row(row.tokens, spans),))


def _score(run: Run, _: Load) -> None:
    verdicts = [Verdict(value, (Score("accuracy", "1", value),)) for value in (0.0, 1.0)]
    with WorkerSession(run, "rewarder") as session:
        queue = ScoringQueue(session)
        while not session.should_stop():
            if not (claimed := queue.claim(_GROUPS_PER_SCORING)):
                session.wait("trajectories to score")
                continue
            session.set_waiting_for(None)
            queue.submit(
                {
                    lease: {record.id: verdicts[record.id % 2] for record in group.records}
                    for lease, group in claimed.items()
                }
            )


def _learn(run: Run, load: Load) -> None:
    with WorkerSession(run, "learner") as session:
        queue = TrainingQueue(session, load.staleness_budget, ORDER)
        step = queue.take_over().step
        while not session.should_stop():
            session.is_paused()
            if scored := queue.scored_groups():
                queue.store_advantages([_with_advantages(group) for group in scored])
            elif batch := queue.next_batch():
                session.set_waiting_for(None)
                step = _commit(queue, batch, step)
            else:
                session.wait("scored groups")


def _with_advantages(group: Group) -> Group:
    records = [replace(each, advantage=(each.reward or 0) - 0.5) for each in group.records]
    return replace(group, records=records)


def _commit(queue: TrainingQueue, batch: list[Group], done: int) -> int:
    staleness = max(done - (group.policy_step or 0) for group in batch)
    tokens, metrics = len(batch) * GROUP * COMPLETION_TOKENS, {f"m{i}": 0.5 for i in range(24)}
    result = StepResult([group.id for group in batch], 0.5, tokens, staleness, 1, None, metrics)
    version = queue.commit(result, "lora")
    # Versions have no files, as their traffic is the object store's.
    queue.publish(version.number, Publication({}, 0, Probe([1] * 25, [-1.0] * 24, 0.1)))
    queue.clean_up(Retention(1))
    return version.step

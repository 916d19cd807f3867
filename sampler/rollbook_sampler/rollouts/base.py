"""The interface between the sampler's loop and a kind of rollout."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

from rollbook_core.types import Ids, MediaItem, Sampling, Trajectory
from rollbook_sampler.engines import Engine, Generation, Generator
from rollbook_sampler.job import SamplerJob
from rollbook_storage.queues.sampling import Assignment
from rollbook_storage.store import Run


@dataclass
class Occupancy:
    """What the rollouts in flight are doing. The loop admits more work by it."""

    generating: int = 0  # in an engine, and not waiting for a tool
    finished_early: int = 0  # waiting only for the rest of their group

    @contextmanager
    def generation(self, rollouts: int) -> Iterator[None]:
        self.generating += rollouts
        try:
            yield
        finally:
            self.generating -= rollouts


class Rollouts(ABC):
    waits_for: str | None = None  # what `rollbook status` says while groups are in flight

    def __init__(self, group_size: int) -> None:
        self.group_size, self.occupancy = group_size, Occupancy()

    @classmethod
    @abstractmethod
    def applies(cls, job: SamplerJob) -> bool:
        """Whether the job asks for this kind."""

    @classmethod
    @abstractmethod
    async def open(cls, stack: AsyncExitStack, run: Run, job: SamplerJob) -> Self:
        """Start what it needs besides the policy's engine, to be closed with `stack`."""

    @abstractmethod
    async def sample(self, work: Assignment, engine: Engine) -> list[Trajectory]:
        """Return a trajectory for each of `work.slots`. Many calls run at once.

        The same assignment and weights give the same trajectories. Raise UnusableTaskError for a
        task that can never succeed.
        """

    async def poll(self) -> None:  # noqa: B027 - most never look at the store
        """Called whenever the store may have changed."""

    async def after_submit(self) -> None:  # noqa: B027
        """Called once finished groups have been stored."""

    async def _generate(
        self,
        engine: Generator,
        prompt: Ids,
        seeds: Sequence[int],
        sampling: Sampling,
        pictures: Sequence[MediaItem],
    ) -> list[Generation]:
        with self.occupancy.generation(len(seeds)):
            return await engine.generate(prompt, seeds, sampling, pictures)

"""One token-in, token-out interface over the inference engines.

An `Engine` samples and scores token ids, and changes policy version while requests run. A
`Backend` is what the config knows of an engine before torch is imported: its name, its keys and
how to start it. registry.py lists the backends.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from rollbook_core.models.vision.images import Read, no_blobs
from rollbook_core.teaching import TokenScores
from rollbook_core.types import Floats, Ids, MediaItem, Row, Sampling, Split, Stop, Task, Weights

if TYPE_CHECKING:
    from rollbook_core.config import Section
    from rollbook_core.models.grammar import Grammar
    from rollbook_core.models.settings import ModelSettings
    from rollbook_sampler.settings import SamplerSettings


@dataclass(frozen=True, eq=False)
class Generation:
    """The prompt with the sampled ids appended, a stop token included, and why it ended."""

    row: Row
    ending: Stop


@dataclass(frozen=True)
class MemoryBudget:
    """What a sampler may have of its GPU's memory."""

    share: float
    cache_bytes: int | None = None  # for each engine, if other processes use the GPU too
    sleeps: bool = False


class UnusableTaskError(Exception):
    """No rollout of this task can ever succeed. The message is the stored reason."""


class UnusablePatchError(Exception):
    """The engine's loader cannot patch this model. It samples nothing until it gets it whole."""


class Generator(Protocol):
    async def generate(
        self,
        prompt: Ids,
        seeds: Sequence[int],
        sampling: Sampling,
        pictures: Sequence[MediaItem] = (),
    ) -> list[Generation]:
        """Continue the prompt once for each seed. Cancelling the call frees its rows.

        Only `sampling` decides how tokens are drawn and where they stop: the engine adds neither
        the model's generation config nor its EOS. The prompt's marks are those of `pictures`.
        """


@runtime_checkable
class ReadsTasks(Protocol):
    """An engine whose computation depends on more of a task than its prompt."""

    def for_task(self, task: Task, split: Split, seed: int) -> Generator:
        """`seed` is the same for all of a group."""


class Engine(Generator, Protocol):
    """A new engine holds the model as named, as version 0."""

    takes_patches: bool  # if not, it is given every version whole

    @property
    def sampled_tokens(self) -> int:
        """Tokens sampled so far, unfinished requests included."""

    async def reply(
        self,
        prompt: Ids,
        seed: int,
        sampling: Sampling,
        pictures: Sequence[MediaItem] = (),
        grammar: "Grammar | None" = None,
        on_token: Callable[[int], None] | None = None,
    ) -> Generation:
        """Like `generate` for one seed, but draw only tokens that the grammar allows.

        `on_token` is told of each token as it is drawn, on any thread, and must return at once.
        """

    async def update(self, version: int, weights: Weights | None) -> None:
        """Switch to a version; None is the model as named. Requests may be in flight.

        Each token's log-prob is what a fresh engine holding its span's version would give, so
        no cache made by one version serves another. The folder may go once this and
        `differing` have returned.
        """

    async def differing(self, weights: Weights | None) -> list[str]:
        """After `update`, name what the engine holds with another checksum than the version's."""

    async def score(self, tokens: Ids, pictures: Sequence[MediaItem] = ()) -> Floats:
        """Return the current version's plain log-probs of `tokens[1:]`."""

    async def score_rows(
        self, rows: Sequence[Row], pictures: Sequence[MediaItem], top_k: int
    ) -> list[TokenScores]:
        """Likewise for each row's sampled tokens, with the `top_k` likeliest in their places."""

    async def sleep(self) -> None:
        """Give the GPU's memory back, and keep the version. No request may be in flight."""

    async def wake(self) -> None:
        """Take the memory again. After `sleep`, nothing but this or `close` may be called."""

    async def close(self) -> None: ...


class Backend(ABC):
    name: str  # as `sampler.engine` gives it
    title: str  # as people write it
    package: str | None = None  # an extra of Rollbook's that it needs
    options: "type[Section]"  # the keys of `sampler` that it reads and others may not
    reserves_memory = False  # whether it takes its whole share of a GPU as it starts

    def why_unsuitable(self, *, has_gpu: bool) -> str | None:
        """Return why `engine: auto` must pass it over here, or None if it may be chosen."""
        return None

    def within(self, sampler: "SamplerSettings", budget: MemoryBudget) -> "SamplerSettings":
        """If it `reserves_memory`, return the settings under which it keeps to a budget."""
        return sampler

    @abstractmethod
    async def start(
        self,
        folder: Path,
        model: "ModelSettings",
        sampler: "SamplerSettings",
        read: Read = no_blobs,
        *,
        alone: bool = True,
    ) -> Engine:
        """`read` fetches a picture's blob. Unless `alone`, a second engine shares the process."""

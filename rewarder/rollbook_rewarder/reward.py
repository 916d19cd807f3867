"""The interface of a reward: what it is given, what it gives back, and its version.

Every score is stored with the version of the reward that gave it, so that a run never compares
scores from different code. A run that resumes with another version scores its rollouts again. The
version of a rule or of `math` is a number that we raise by hand. That of a judge, a reward model or
a user's function is a digest of whatever decides its scores: the prompt and the model's name, the
weights, or the source files and options. Addresses, keys and folders are left out, so the version
is the same on every machine. Changing how one is derived makes stored runs score everything again.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar, Final, Generic, TypeVar

from rollbook_core.plugins.loading import is_plugin
from rollbook_core.types import Ending, Episode, Score, Task, Trajectory
from rollbook_rewarder.settings import RewardSettings

Reference = TypeVar("Reference")


class NotApplicable(Enum):
    """Stands in for the reference of a task that a reward does not score."""

    NOT_APPLICABLE = "not applicable"


NOT_APPLICABLE: Final = NotApplicable.NOT_APPLICABLE


@dataclass(frozen=True)
class Request:
    """A task's group of completions. Each sequence has an item for each completion."""

    task: Task
    completions: Sequence[str]
    # The indices to score, if not all. The others are there for rewards that see a whole group.
    to_score: Sequence[int] | None = None
    token_ids: Sequence[list[int]] | None = None
    seed: int = 0
    step: int = 0
    columns: Sequence[Mapping[str, object]] | None = None  # if they are not the task's
    episodes: Sequence[Trajectory] | None = None  # if the completions end multi-turn rollouts
    # Scores that need not be computed again, by index, label and version.
    stored_scores: Mapping[tuple[int, str, str], Score] = field(default_factory=dict)
    endings: Sequence[Ending] | None = None
    stored_rewards: Sequence[float | None] | None = None  # they count for those not scored now
    system_prompt: str | None = None  # for a prompt that has none
    read_blob: Callable[[str], bytes] | None = None  # gives a run's stored media
    is_from_a_run: bool = False  # then the task was checked, and completions hold their prefill
    is_held_out: bool = False  # then a score must mean the same in every evaluation
    may_read_files: bool = True  # not for a task that came over the network

    @property
    def indices(self) -> Sequence[int]:
        return range(len(self.completions)) if self.to_score is None else self.to_score

    def episode(self, index: int) -> Episode | None:
        return self.episodes[index].episode if self.episodes else None


@dataclass(frozen=True)
class Failure:
    error: str


@dataclass(frozen=True)
class Detailed:
    """A score, with what its function logged about the completion, or its parts by turn."""

    value: float | None
    logged: Mapping[str, object] | None = None
    by_turn: Sequence[float | None] | None = None


Outcome = float | Failure | Detailed | None  # None is "not applicable"


class Reward(ABC, Generic[Reference]):
    """An entry of the config's `rewards`, ready to run.

    A subclass is one kind of reward. It declares the options that it reads, and `registry` refuses
    a config that sets those of another kind.
    """

    entry_options: ClassVar[tuple[str, ...]] = ()  # keys of its entry in `rewards`
    rewarder_options: ClassVar[tuple[str, ...]] = ()  # keys of the `rewarder` section

    scores_whole_group = False

    def __init__(self, settings: RewardSettings) -> None:
        self.settings = settings
        self.label = settings.label or settings.name
        self.derived_version = "1"

    @classmethod
    def rewarder_options_for(cls, entry: RewardSettings) -> tuple[str, ...]:
        """Return those of `rewarder_options` that the entry does not override."""
        return cls.rewarder_options

    @property
    def version(self) -> str:
        name = self.settings.name
        if self.settings.version:
            return self.settings.version
        # Scores are kept by label and version, and a label may pass from one built-in to another.
        if self.label != name and not is_plugin(name):
            return f"{name}-{self.derived_version}"
        return self.derived_version

    @abstractmethod
    def read_reference(self, task: Task) -> Reference | NotApplicable:
        """Return what completions are scored against. Raise ValueError if the task is malformed."""

    @abstractmethod
    async def score(
        self, request: Request, reference: Reference, indices: list[int]
    ) -> list[Outcome]:
        """Return an outcome for the completion at each index."""

    async def start(self) -> None:
        """Load what scoring needs. Raise a RollbookError if that cannot be done."""

    async def close(self) -> None:
        """End its processes and connections."""


def version_of(*parts: object) -> str:
    """Return a short name that depends on `parts` alone, on every machine."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:12]

"""What every kind of reward is given, and what it gives back."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollbook_core.plugins.loading import is_plugin
from rollbook_core.types import Ending, Score, Task, Trajectory
from rollbook_rewarder.settings import RewardSettings

NOT_APPLICABLE = object()


@dataclass(frozen=True)
class Request:
    """A task's group of completions. Those not `wanted` are there for group functions to see."""

    task: Task
    completions: Sequence[str]
    wanted: Sequence[int] | None = None
    token_ids: Sequence[list[int]] | None = None
    seed: int = 0
    step: int = 0
    columns: Sequence[Mapping[str, Any]] | None = None  # each completion's, if not the task's
    episodes: Sequence[Trajectory] | None = None  # if the completions end multi-turn rollouts
    # Scores that need not be computed again, by place in the group, function and version.
    known: Mapping[tuple[int, str, str], Score] = field(default_factory=dict)
    endings: Sequence[Ending] | None = None
    rewards: Sequence[float | None] | None = None  # as stored, which counts for those not wanted
    system_prompt: str | None = None  # for a prompt that has none
    read_blob: Callable[[str], bytes] | None = None  # gives a run's stored pictures
    is_from_a_run: bool = False  # then the task was checked, and completions hold their prefill
    may_read_files: bool = True  # not for a task that came over the network

    @property
    def places(self) -> Sequence[int]:
        return range(len(self.completions)) if self.wanted is None else self.wanted


@dataclass(frozen=True)
class Failure:
    error: str


Outcome = float | Failure | None  # None is "not applicable"


class Reward:
    """An entry of `rewards`, ready to run."""

    sees_group = False

    def __init__(self, settings: RewardSettings) -> None:
        self.settings = settings
        self.label = settings.label or settings.name
        self.derived_version = "1"

    @property
    def version(self) -> str:
        settings = self.settings
        # Scores are kept by label and version, and a label may pass from one built-in to another.
        is_renamed = self.label != settings.name and not is_plugin(settings.name)
        return settings.version or f"{settings.name}-" * is_renamed + self.derived_version

    def read(self, task: Task) -> Any:
        """Return the task's reference, or NOT_APPLICABLE. Raise ValueError if it is malformed."""
        return None

    async def start(self) -> None:
        """Load what scoring needs. Raise a RollbookError if that cannot be done."""

    async def score(self, request: Request, reference: Any, places: list[int]) -> list[Outcome]:
        raise NotImplementedError

    async def close(self) -> None:
        """End its processes and connections."""


def version_of(*parts: Any) -> str:
    """Return a short name that depends on `parts` alone, on every machine."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:12]

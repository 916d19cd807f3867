"""What the agent loop asks of an environment."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, SupportsFloat

from rollbook_core.models.replies import outside_reasoning
from rollbook_core.redaction import hide
from rollbook_core.types import Task

if TYPE_CHECKING:
    from rollbook_sampler.tools.python.module_copies import ModuleCopies
    from rollbook_sampler.tools.session import ToolSession
    from rollbook_sampler.tools.toolbox import Toolbox

Step = tuple[str | None, float | None, bool]  # the observation, the reward, and whether it is over

RESET_OPTIONS = "reset_options"  # a task's column


class EnvironmentFailedError(Exception):
    """The environment raised, hung or returned nonsense, so the episode has no score."""


class EnvironmentKind(ABC):
    """What `sampler.environment` names. Making one checks the name, and starts nothing."""

    may_step = True
    gives_rewards = True

    def __init__(self, name: str, timeout: float) -> None:
        self.name, self.timeout = name, timeout

    @abstractmethod
    def new(self) -> Environment:
        """Return one episode's environment."""

    @property
    def reads(self) -> list[str] | None:
        """The parts of a task that `reset` takes, or None if it takes them all."""
        return ["seed", RESET_OPTIONS]

    def problem_with(self, task: Task) -> str | None:
        """Say why no episode can begin with this task, if none can."""
        seed = task.columns.get("seed")
        if seed is not None and not (type(seed) is int and 0 <= seed < 2**32):
            return f"`seed` must be a whole number from 0 to {2**32 - 1}"
        if not isinstance(task.columns.get(RESET_OPTIONS), dict | None):
            return f"`{RESET_OPTIONS}` must be an object"
        return None

    async def close(self) -> None:  # noqa: B027 - most have nothing to end
        """End what its episodes shared."""


class Environment(ABC):
    """One episode's. Any method but `close` may raise EnvironmentFailedError."""

    steps = True  # whether replies go to `step`. It is settled once `make` has returned

    def __init__(self, name: str) -> None:
        self.name = name
        self.reward: float | None = None

    @abstractmethod
    async def make(self, modules: ModuleCopies | None = None) -> None:
        """Start it. If this fails, there is nothing to close."""

    @abstractmethod
    async def reset(self, task: Task, seed: int) -> str | None:
        """Return the first observation, if there is one. A task's own `seed` comes first."""

    @abstractmethod
    async def step(self, reply: str) -> Step: ...

    @abstractmethod
    async def close(self) -> None: ...

    @property
    def tools(self) -> list[Callable[..., object]]:
        return []

    def tool_session(
        self, toolbox: Toolbox, modules: ModuleCopies | None = None
    ) -> AbstractAsyncContextManager[ToolSession]:
        return toolbox.session(self.tools, modules)

    def after_calls(self) -> tuple[float | None, bool]:
        """Return what a turn's tool calls earned, and whether they ended the episode."""
        return None, False

    async def add_final_reward(self) -> None:  # noqa: B027 - most pay as they go
        """Add what is paid once the episode has ended."""

    def _add_reward(self, hook: str, reward: object) -> float | None:
        if reward is None:
            return None
        try:
            value = float(reward) if isinstance(reward, SupportsFloat) else math.nan
        except (TypeError, ValueError, RuntimeError):  # an array of several
            value = math.nan
        if not math.isfinite(value):
            raise self._failure(hook, f"gave the reward {reward!r:.80}, which is not a number")
        self.reward = (self.reward or 0.0) + value
        return value

    def _failure(self, hook: str, cause: str) -> EnvironmentFailedError:
        return EnvironmentFailedError(hide(f"{self.name}: {hook} {cause}"))


def move_in(reply: str) -> str:
    """A move that the model only considered in its reasoning must not be played."""
    return outside_reasoning(reply)[0]


def seed_of(task: Task, group_seed: int) -> int:
    own = task.columns.get("seed")
    return group_seed if own is None else own

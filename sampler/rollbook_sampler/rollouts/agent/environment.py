"""A user's environment: a plain class, of which each episode gets an instance.

`reset`, `step`, `get_reward` and `close` are hooks that the loop calls, and every other public
method is a tool. Each hook has a deadline, and what it returns is checked. A hook that fails ends
its episode without a score, and leaves the other episodes running.
"""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable
from typing import SupportsFloat

from rollbook_core.errors import ConfigError, DataError
from rollbook_core.models.conversations import tools_of
from rollbook_core.plugins.loading import call_by_name, load_function
from rollbook_core.redaction import hide
from rollbook_core.types import Schemas, Task
from rollbook_sampler.tools.python.module_copies import ModuleCopies
from rollbook_sampler.tools.python.threads import call_off_the_loop

logger = logging.getLogger(__name__)

_HOOKS = ("reset", "step", "get_reward", "close")


class EnvironmentFailedError(Exception):
    """The environment raised, hung or returned nonsense, so the episode has no score."""


class EnvironmentClass:
    def __init__(self, name: str, timeout: float) -> None:
        self.name, self.timeout = name, timeout
        try:
            self.make = load_function(name)
        except ConfigError as error:
            raise ConfigError(f"sampler.environment: {error}") from error
        if not inspect.isclass(self.make):
            raise ConfigError(f"sampler.environment: {name} is not a class.")
        if needed := _required(self.make):
            raise ConfigError(
                f"sampler.environment: {name} is made without arguments, but takes "
                f"`{needed[0]}`. Take a task's columns in `reset`."
            )
        self._methods = dict(inspect.getmembers(self.make, _is_method))
        self.hooks = {key for key in self._methods if key in _HOOKS}
        self.tools = [key for key in self._methods if key not in _HOOKS and not key.startswith("_")]
        if not self.tools and "step" not in self.hooks:
            raise ConfigError(
                f"sampler.environment: {name} has neither `step` nor a public method to be a tool."
            )

    @property
    def gives_rewards(self) -> bool:
        return bool(self.hooks & {"step", "get_reward"})

    @property
    def reads(self) -> list[str] | None:
        """The parts of a task that `reset` takes, or None if it takes them all."""
        if "reset" not in self.hooks:
            return []
        parameters = inspect.signature(self._methods["reset"]).parameters.values()
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return None if takes_all else [each.name for each in parameters if each.name != "self"]

    def missing_for(self, task: Task) -> list[str]:
        """Return what `reset` asks for and the task lacks."""
        asked = _required(self._methods["reset"])[1:] if "reset" in self.hooks else []
        return [name for name in asked if name not in _offered(task, 0)]


def tools_to_show(task: Task, offered: Schemas, environment: EnvironmentClass | None) -> Schemas:
    """Return the row's own `tools`, if it has any and their calls can be answered."""
    if not (own := tools_of(task)):
        return offered
    if not offered and environment and "step" in environment.hooks:
        return own  # calls are replies like any other, and `step` gets them
    names = [tool["function"]["name"] for tool in offered]
    if missing := [t["function"]["name"] for t in own if t["function"]["name"] not in names]:
        raise DataError(
            f"its `tools` column has {missing[0]}, which is not one of the sampler's tools. Add "
            "that tool, or set data.columns.metadata: [tools] to keep the column from the model"
        )
    return own


class Environment:
    def __init__(self, kind: EnvironmentClass) -> None:
        self._kind = kind
        self._instance: object = None
        self.steps = "step" in kind.hooks
        self.reward: float | None = None

    @property
    def tools(self) -> list[Callable[..., object]]:
        return [self._method(name) for name in self._kind.tools]

    async def make(self, modules: ModuleCopies | None = None) -> None:
        make: object = self._kind.make
        if modules:
            make = await self._guarded("__init__", lambda: modules.function(self._kind.name))
        assert callable(make)
        self._instance = await self._guarded("__init__", make)

    async def reset(self, task: Task, seed: int) -> str | None:
        """Return the first observation, if there is one."""
        if "reset" not in self._kind.hooks:
            return None
        method, offered = self._method("reset"), _offered(task, seed)
        seen = await self._guarded("reset", lambda: call_by_name("reset", method, offered))
        if not isinstance(seen, str | None):
            raise self._failure("reset", f"returned {seen!r:.80}, not text or None")
        return seen

    async def step(self, reply: str) -> tuple[str | None, float | None, bool]:
        """Return the observation, the reward, and whether the episode is over."""
        match await self._guarded("step", lambda: self._method("step")(reply)):
            case (str() | None as observation, reward, done):
                return observation, self._add_reward("step", reward), bool(done)
            case other:
                raise self._failure("step", f"returned {other!r:.80}, not (text, reward, done)")

    async def add_final_reward(self) -> None:
        if "get_reward" in self._kind.hooks:
            self._add_reward(
                "get_reward", await self._guarded("get_reward", self._method("get_reward"))
            )

    async def close(self) -> None:
        """A failure here is only logged, as the episode itself is whole."""
        try:
            if "close" in self._kind.hooks:
                await self._guarded("close", self._method("close"))
        except EnvironmentFailedError as error:
            logger.warning("%s", error)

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

    def _method(self, name: str) -> Callable[..., object]:
        method: Callable[..., object] = getattr(self._instance, name)
        return method

    async def _guarded(self, hook: str, function: Callable[[], object]) -> object:
        try:
            async with asyncio.timeout(self._kind.timeout) as deadline:
                return await call_off_the_loop(function)
        except (Exception, SystemExit) as error:  # it is the user's code
            late = f"did not return in {self._kind.timeout:g} s"
            cause = late if deadline.expired() else f"raised {type(error).__name__}: {error}"
            raise self._failure(hook, cause) from error

    def _failure(self, hook: str, cause: str) -> EnvironmentFailedError:
        return EnvironmentFailedError(hide(f"{self._kind.name}.{hook} {cause}"))


def _is_method(member: object) -> bool:
    return inspect.isroutine(member) and callable(member)  # a cached property is not callable


def _offered(task: Task, seed: int) -> dict[str, object]:
    return {"seed": seed, **task.columns, "prompt": task.prompt, "answer": task.answer}


def _required(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p.name for p in named if p.default is p.empty]

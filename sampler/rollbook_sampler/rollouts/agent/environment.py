"""A user's environment: a plain class, of which each episode gets an instance.

`reset`, `step`, `get_reward` and `close` are hooks that the loop calls, and every other public
method is a tool. Each hook has a deadline, and what it returns is checked. A hook that fails ends
its episode without a score, and leaves the other episodes running.
"""

import asyncio
import inspect
import logging
from collections.abc import Callable

from rollbook_core.errors import ConfigError, DataError
from rollbook_core.models.conversations import tools_of
from rollbook_core.named import require_extra
from rollbook_core.plugins.loading import call_by_name, load_function
from rollbook_core.redaction import hide
from rollbook_core.types import Schemas, Task
from rollbook_sampler.environments.base import (
    Environment,
    EnvironmentFailedError,
    EnvironmentKind,
    Step,
)
from rollbook_sampler.environments.hosted import HostedGames
from rollbook_sampler.environments.names import is_named
from rollbook_sampler.rollouts.agent.settings import EpisodeSettings
from rollbook_sampler.tools.python.module_copies import ModuleCopies
from rollbook_sampler.tools.python.threads import call_off_the_loop

logger = logging.getLogger(__name__)

_HOOKS = ("reset", "step", "get_reward", "close")


def environment_kind(settings: EpisodeSettings) -> EnvironmentKind | None:
    """Return what `sampler.environment` names: a class, or another package's environment."""
    if not (name := settings.environment):
        return None
    if name.startswith("openenv:"):
        require_extra("openenv", f"sampler.environment: {name}", "websockets")
        from rollbook_sampler.environments.openenv import OpenEnvServer

        return OpenEnvServer(name, settings)
    return (HostedGames if is_named(name) else EnvironmentClass)(name, settings.tool_timeout)


class EnvironmentClass(EnvironmentKind):
    def __init__(self, name: str, timeout: float) -> None:
        super().__init__(name, timeout)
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
        self.may_step = "step" in self.hooks
        self.gives_rewards = bool(self.hooks & {"step", "get_reward"})

    def new(self) -> Environment:
        return _Instance(self)

    @property
    def reads(self) -> list[str] | None:
        if "reset" not in self.hooks:
            return []
        parameters = inspect.signature(self._methods["reset"]).parameters.values()
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return None if takes_all else [each.name for each in parameters if each.name != "self"]

    def problem_with(self, task: Task) -> str | None:
        asked = _required(self._methods["reset"])[1:] if "reset" in self.hooks else []
        missing = [name for name in asked if name not in _offered(task, 0)]
        return f"{self.name}.reset takes `{missing[0]}`, which it lacks" if missing else None


def tools_to_show(task: Task, offered: Schemas, environment: EnvironmentKind | None) -> Schemas:
    """Return the row's own `tools`, if it has any and their calls can be answered."""
    if not (own := tools_of(task)):
        return offered
    if not offered and environment and environment.may_step:
        return own  # calls are replies like any other, and `step` gets them
    names = [tool["function"]["name"] for tool in offered]
    if missing := [t["function"]["name"] for t in own if t["function"]["name"] not in names]:
        raise DataError(
            f"its `tools` column has {missing[0]}, which is not one of the sampler's tools. Add "
            "that tool, or set data.columns.metadata: [tools] to keep the column from the model"
        )
    return own


class _Instance(Environment):
    def __init__(self, kind: EnvironmentClass) -> None:
        super().__init__(kind.name)
        self._kind = kind
        self._instance: object = None
        self.steps = kind.may_step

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
        if "reset" not in self._kind.hooks:
            return None
        method, offered = self._method("reset"), _offered(task, seed)
        seen = await self._guarded("reset", lambda: call_by_name("reset", method, offered))
        if not isinstance(seen, str | None):
            raise self._failure("reset", f"returned {seen!r:.80}, not text or None")
        return seen

    async def step(self, reply: str) -> Step:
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

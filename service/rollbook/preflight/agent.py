"""Trying a config's tools and environment once, before anything is stored or loaded."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import cache, partial
from typing import TypeVar

from rollbook.config import Config
from rollbook_core.errors import ConfigError, DataError
from rollbook_core.types import Schemas, Task
from rollbook_sampler.environments.base import Environment, EnvironmentFailedError, EnvironmentKind
from rollbook_sampler.environments.names import is_named
from rollbook_sampler.rollouts.agent.environment import environment_kind, tools_to_show

T = TypeVar("T")


def find_tools(config: Config) -> Schemas:
    """Return the schemas that the model will be shown. An unreachable server is an error."""
    return _run(_find_tools(config)) if config.sampler.is_multi_turn else []


def environment_checker(config: Config) -> Callable[[Task], None]:
    """Return a function that refuses a task which the environment or the tools cannot serve."""
    if not config.sampler.is_multi_turn or config.sampler.outside_agents:
        return lambda _: None
    kind, offered = _environment(config), cache(partial(find_tools, config))
    # Much about another package's environment shows only once it is reset.
    is_untried = kind is not None and is_named(kind.name)

    def check(task: Task) -> None:
        nonlocal is_untried
        if kind and (problem := kind.problem_with(task)):
            raise DataError(f"{task.where}: {problem}.")
        if kind and is_untried:
            is_untried = False
            _run(_try_to_begin(config, kind, task))
        if task.columns.get("tools"):
            try:
                tools_to_show(task, offered(), kind)
            except DataError as error:
                raise DataError(f"{task.where}: {error}.") from None

    return check


def environment_reads(config: Config) -> list[str] | None:
    kind = _environment(config)
    return kind.reads if kind else None


def _run(trial: Coroutine[None, None, T]) -> T:
    try:
        with ThreadPoolExecutor(1) as thread:  # the caller's may run a loop, as in a notebook
            return thread.submit(asyncio.run, trial).result()
    except EnvironmentFailedError as error:
        raise ConfigError(f"sampler.environment: {error}") from None


def _environment(config: Config) -> EnvironmentKind | None:
    if (kind := environment_kind(config.sampler)) is None:
        return None
    if not is_named(kind.name):
        _check_plain_replies(config, has_step=kind.may_step)
    if not kind.gives_rewards and any(reward.name == "environment" for reward in config.rewards):
        raise ConfigError(f"rewards: environment needs `step` or `get_reward` in {kind.name}.")
    return kind


def _check_plain_replies(config: Config, *, has_step: bool) -> None:
    if has_step and config.sampler.end_on_plain_reply:
        raise ConfigError(
            "sampler.end_on_plain_reply has no effect, as plain replies go to "
            f"{config.sampler.environment}.step."
        )


async def _made(stack: AsyncExitStack, kind: EnvironmentKind) -> Environment:
    stack.push_async_callback(kind.close)
    environment = kind.new()
    await environment.make()
    stack.push_async_callback(environment.close)
    return environment


async def _try_to_begin(config: Config, kind: EnvironmentKind, task: Task) -> None:
    async with AsyncExitStack() as stack:
        environment = await _made(stack, kind)
        _check_plain_replies(config, has_step=environment.steps)
        seen = await environment.reset(task, 0)
    if not (seen or task.prompt or config.data.system_prompt):
        raise DataError(
            f"{task.where}: it has no prompt, and {kind.name} begins with no text. "
            "Say what to do, as in builtin:seeds(prompt='Open the safe.')."
        )


async def _find_tools(config: Config) -> Schemas:
    from rollbook_sampler.tools.browse import read_browse_agent
    from rollbook_sampler.tools.python.threads import one_thread
    from rollbook_sampler.tools.toolbox import open_toolbox, try_copying

    settings = config.sampler
    if settings.agent_config_path:
        read_browse_agent(settings.agent_config_path)
    async with AsyncExitStack() as stack:
        opening = open_toolbox(settings, has_environment=bool(settings.environment))
        toolbox = await stack.enter_async_context(opening)
        if kind := environment_kind(settings):
            if settings.tool_connections == "per_rollout" and not is_named(kind.name):
                try_copying("sampler.environment", [kind.name])
            stack.enter_context(one_thread())
            session = (await _made(stack, kind)).tool_session(toolbox)
        else:
            session = toolbox.session()
        return (await stack.enter_async_context(session)).schemas

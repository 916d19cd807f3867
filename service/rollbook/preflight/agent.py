"""Trying a config's tools and environment once, before anything is stored or loaded."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import cache, partial

from rollbook.config import Config
from rollbook_core.errors import ConfigError, DataError
from rollbook_core.types import Schemas, Task
from rollbook_sampler.rollouts.agent.environment import (
    Environment,
    EnvironmentClass,
    EnvironmentFailedError,
    tools_to_show,
)


def find_tools(config: Config) -> Schemas:
    """Return the schemas that the model will be shown. An unreachable server is an error."""
    if not config.sampler.is_multi_turn:
        return []
    with ThreadPoolExecutor(1) as thread:  # the caller's may already run a loop, as in a notebook
        return thread.submit(asyncio.run, _find_tools(config)).result()


def environment_checker(config: Config) -> Callable[[Task], None]:
    """Return a function that refuses a task which the environment or the tools cannot serve."""
    if not config.sampler.is_multi_turn or config.sampler.outside_agents:
        return lambda _: None
    env_class, offered = _environment(config), cache(partial(find_tools, config))

    def check(task: Task) -> None:
        if env_class and (missing := env_class.missing_for(task)):
            raise DataError(
                f"{task.where}: {env_class.name}.reset takes `{missing[0]}`, which it lacks."
            )
        if task.columns.get("tools"):
            try:
                tools_to_show(task, offered(), env_class)
            except DataError as error:
                raise DataError(f"{task.where}: {error}.") from None

    return check


def environment_reads(config: Config) -> list[str] | None:
    env_class = _environment(config)
    return env_class.reads if env_class else None


def _environment(config: Config) -> EnvironmentClass | None:
    if not config.sampler.environment:
        return None
    env_class = EnvironmentClass(config.sampler.environment, config.sampler.tool_timeout)
    if "step" in env_class.hooks and config.sampler.end_on_plain_reply:
        raise ConfigError(
            "sampler.end_on_plain_reply has no effect, as plain replies go to "
            f"{env_class.name}.step."
        )
    if not env_class.gives_rewards and any(
        reward.name == "environment" for reward in config.rewards
    ):
        raise ConfigError(f"rewards: environment needs `step` or `get_reward` in {env_class.name}.")
    return env_class


async def _find_tools(config: Config) -> Schemas:
    from rollbook_sampler.tools.browse import read_browse_agent
    from rollbook_sampler.tools.python.threads import one_thread
    from rollbook_sampler.tools.toolbox import open_toolbox, try_copying

    settings, functions = config.sampler, []
    if settings.agent_config_path:
        read_browse_agent(settings.agent_config_path)
    try:
        async with AsyncExitStack() as stack:
            opening = open_toolbox(settings, has_environment=bool(settings.environment))
            toolbox = await stack.enter_async_context(opening)
            if settings.environment:
                environment = Environment(
                    EnvironmentClass(settings.environment, settings.tool_timeout)
                )
                if settings.tool_connections == "per_rollout":
                    try_copying("sampler.environment", [settings.environment])
                stack.enter_context(one_thread())
                await environment.make()
                stack.push_async_callback(environment.close)
                functions = environment.tools
            return (await stack.enter_async_context(toolbox.session(functions))).schemas
    except EnvironmentFailedError as error:
        raise ConfigError(f"sampler.environment: {error}") from None

"""Rollbook's public Python API. Everything not named in `__all__` is private.

This package is the service around the workers. Each folder imports only those below it here:

    cli                 the `rollbook` command
    api, doctor         the REST API, which also serves viewer/; and diagnosis
    selftest            checking a machine's devices and packages on tiny models
    driver              what `train`, `eval` and `join` do
    export              models, adapters and rollouts as files
    output              progress in the terminal and in trackers
    launch              starting worker processes, and replacing lost ones
    preflight           checking a config and its inputs before any worker starts
    config, runs.py     the run's config; and finding a stored run without one

client.py is the Python client of the REST API.
"""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook_core.errors import RollbookError

if TYPE_CHECKING:
    from rollbook.client import ApiError, Client, Episode, NewTask, data_url
    from rollbook.driver import Result
    from rollbook.driver.arguments import ConfigSource, Overrides
    from rollbook.driver.callbacks import Callback, Event

__all__ = [
    "ApiError",
    "Client",
    "Episode",
    "Event",
    "NewTask",
    "Result",
    "RollbookError",
    "data_url",
    "evaluate",
    "train",
]
_HOMES = {"Event": "rollbook.driver.callbacks", "Result": "rollbook.driver"}


def __getattr__(name: str) -> Any:
    """Import a class when it is asked for, so that the command line starts at once."""
    if name not in __all__:
        raise AttributeError(f"module 'rollbook' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "rollbook.client")), name)


def train(
    config: "ConfigSource",
    overrides: "Overrides" = (),
    *,
    train_data: Any = None,
    eval_data: Any = None,
    rewards: Any = None,
    tools: Any = None,
    callbacks: "Callback | Sequence[Callback]" = (),
) -> "Result":
    """Run or resume a run, as `rollbook train CONFIG key=value ...` does.

    Args:
        config: A bundled config's name, a YAML file's path, or a dict of the same sections.
        overrides: Texts such as `"learner.max_steps=5"`, or a dict of such keys with values.
        train_data: A list of rows, a data frame, a `datasets.Dataset`, or a file's path.
        eval_data: Likewise, or a dict of named held-out sets.
        rewards: Callables and built-in rewards' names. Give a weight as `(reward, 0.5)`.
        tools: Callables, or a dict of them by name.
        callbacks: Functions that get an `Event` for each step and evaluation.

    Raises:
        RollbookError: The arguments are wrong, or the run failed.
        KeyboardInterrupt: A signal such as Ctrl-C stopped the run, after a checkpoint.
    """
    _begin()
    from rollbook.config import load_config
    from rollbook.driver import training
    from rollbook.driver.arguments import Arguments
    from rollbook.driver.callbacks import calling_back

    given = Arguments(
        config, overrides, train_data=train_data, eval_data=eval_data, rewards=rewards, tools=tools
    )
    loaded = load_config(given.config, given.overrides)
    with calling_back(callbacks), given.available(loaded):
        return training.train(loaded).stored_by(loaded)


def evaluate(
    config: "ConfigSource | None" = None,
    overrides: "Overrides" = (),
    *,
    step: int | None = None,
    best: bool = False,
    model: str | Path | None = None,
    adapter: str | Path | None = None,
    train_data: Any = None,
    eval_data: Any = None,
    rewards: Any = None,
    tools: Any = None,
    callbacks: "Callback | Sequence[Callback]" = (),
) -> "Result":
    """Score a run's weights, or any model or adapter, as `rollbook eval` does.

    The arguments that are not described here are those of `train`.

    Args:
        config: It may be left out if `model` is given.
        step: A kept step of the run, or 0. Default: the newest.
        best: Take the kept step with the best held-out reward.
        model: A hub id, a model's or an adapter's folder, or `run:NAME`, to score instead.
        adapter: A PEFT adapter for the model.
    """
    _begin()
    from rollbook.driver import evaluation
    from rollbook.driver.arguments import Arguments
    from rollbook.driver.callbacks import calling_back
    from rollbook.driver.eval_config import (
        has_other_callables,
        load_for_evaluation,
        with_its_runs_weights,
    )

    objects = {"train_data": train_data, "eval_data": eval_data, "rewards": rewards, "tools": tools}
    given = Arguments({} if config is None else config, overrides, **objects)
    loaded, apart = load_for_evaluation(
        None if config is None else given.config,
        given.overrides,
        model=str(model) if model else None,
        adapter=str(adapter) if adapter else None,
    )
    with calling_back(callbacks), given.available(loaded):
        if not apart and has_other_callables(loaded):
            loaded, apart = with_its_runs_weights(loaded), True
        return evaluation.evaluate(loaded, step, best=best, apart=apart)


def _begin() -> None:
    from rollbook.launch import fork_server
    from rollbook_core.plugins.loading import stop_if_importing

    stop_if_importing()
    fork_server.start_if_needed()

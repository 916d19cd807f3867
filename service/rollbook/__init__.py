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
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook_core.errors import RollbookError
from rollbook_core.redaction import hidden_in_output

if TYPE_CHECKING:
    from rollbook.client import ApiError, Client, Episode, NewTask, data_url
    from rollbook.config import Config
    from rollbook.driver import Result

__all__ = [
    "ApiError",
    "Client",
    "Episode",
    "NewTask",
    "RollbookError",
    "data_url",
    "evaluate",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import the client when it is asked for, so that the command line starts at once."""
    if name not in __all__:
        raise AttributeError(f"module 'rollbook' has no attribute {name!r}")
    return getattr(importlib.import_module("rollbook.client"), name)


def train(config: str | Path, overrides: Sequence[str] = ()) -> "Result":
    """Run or resume a run, as `rollbook train CONFIG key=value ...` does."""
    with _configured(config, overrides) as loaded:
        from rollbook.driver.training import train

        return train(loaded)


def evaluate(
    config: str | Path, overrides: Sequence[str] = (), *, step: int | None = None
) -> "Result":
    """Evaluate a run's newest weights, or those after `step`, as `rollbook eval` does."""
    with _configured(config, overrides) as loaded:
        from rollbook.driver.evaluation import evaluate

        return evaluate(loaded, step)


@contextmanager
def _configured(config: str | Path, overrides: Sequence[str]) -> Iterator["Config"]:
    """The caller may be a script that names its own functions, which workers must not run again."""
    from rollbook_core.plugins import loading, scripts

    loading.stop_if_importing()
    from rollbook.config import load_config

    loaded = load_config(config, overrides)
    with scripts.carrying(loaded.model_dump()), hidden_in_output():
        yield loaded

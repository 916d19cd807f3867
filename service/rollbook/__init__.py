"""Rollbook's public Python API. Everything not named here is private."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook_core.errors import RollbookError

if TYPE_CHECKING:
    from rollbook.driver.result import Result

__all__ = ["RollbookError", "evaluate", "train"]


def train(config: str | Path, overrides: Sequence[str] = ()) -> "Result":
    """Run or resume a run, as `rollbook train CONFIG key=value ...` does."""
    from rollbook.config import load_config
    from rollbook.driver.training import train

    return train(load_config(config, overrides))


def evaluate(
    config: str | Path, overrides: Sequence[str] = (), *, step: int | None = None
) -> "Result":
    """Evaluate a run's newest weights, or those after `step`, as `rollbook eval` does."""
    from rollbook.config import load_config
    from rollbook.driver.evaluation import evaluate

    return evaluate(load_config(config, overrides), step)

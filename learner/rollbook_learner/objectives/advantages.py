"""Advantages: how much better than the rest of its group each record is."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from rollbook_core.errors import RunError
from rollbook_core.plugins.loading import is_plugin, load_function
from rollbook_core.types import Span
from rollbook_learner.objectives.settings import ObjectiveSettings

Values = NDArray[np.float64]


def mean(rewards: Values) -> Values:
    centred = rewards - rewards.mean()
    # Three rewards of 0.1 have a mean that is not quite 0.1, and must still give exactly 0.
    return np.where(np.abs(centred) <= 1e-12 * np.abs(rewards).max(), 0.0, centred)


def loo(rewards: Values) -> Values:
    return mean(rewards) * len(rewards) / (len(rewards) - 1)


def zscore(rewards: Values) -> Values:
    return mean(rewards) / float(rewards.std(ddof=1) + 1e-4)


def find_estimator(name: str) -> Callable[[Values], Values]:
    return (
        load_function(name)
        if is_plugin(name)
        else {"mean": mean, "loo": loo, "zscore": zscore}[name]
    )


def group_advantages(rewards: Sequence[float], settings: ObjectiveSettings) -> list[float]:
    scores = np.array(rewards, np.float64)
    result = find_estimator(settings.advantage_estimator)(scores.copy())
    try:
        advantages = np.asarray(result, np.float64)
    except (TypeError, ValueError):
        advantages = np.zeros(0)
    if advantages.shape != scores.shape or not np.isfinite(advantages).all():
        raise RunError(
            f"objective.advantage_estimator: {settings.advantage_estimator} must return a finite "
            f"number for each reward, but gave {result!r} for {list(rewards)}."
        )
    if settings.sign_clamp:
        advantages = np.where(scores > 0.5, advantages.clip(min=0), advantages.clip(max=0))
    return [float(advantage) * settings.adv_scaling for advantage in advantages]


def turn_advantage(advantage: float, span: Span) -> float:
    """A malformed or repeated turn is never encouraged, however well the rollout ended."""
    return min(advantage, 0.0) if span.is_mistake else advantage

"""Scoring groups of completions with the configured reward functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rollbook_core.errors import ConfigError, DataError
from rollbook_core.plugins import is_plugin, load_function
from rollbook_core.records import Score, Task, Verdict
from rollbook_rewarder import rules
from rollbook_rewarder.settings import RewardSettings

_BUILT_IN = {"exact_match": rules.exact_match, "last_number": rules.last_number}


def task_checker(rewards: Sequence[RewardSettings]) -> Callable[[Task], None]:
    """Check the rewards, and return a function that refuses a task they could not score."""
    for reward in rewards:
        _find(reward.name)

    def check(task: Task) -> None:
        if task.answer is None and any(reward.name in _BUILT_IN for reward in rewards):
            raise DataError(f"{task.where}: needs an `answer`.")

    return check


class Scorer:
    def __init__(self, rewards: Sequence[RewardSettings]) -> None:
        self._rewards = [(reward, _find(reward.name)) for reward in rewards]

    def score(self, task: Task, completion: str) -> Verdict:
        scores = [_call(reward.name, call, task, completion) for reward, call in self._rewards]
        if any(score.error for score in scores):
            return Verdict(None, tuple(scores))
        weights = [reward.weight for reward, _ in self._rewards]
        total = sum(w * (s.value or 0) for w, s in zip(weights, scores, strict=True))
        return Verdict(total, tuple(scores))


def _find(name: str) -> Callable[..., Any]:
    if is_plugin(name):
        return load_function(name)
    if name not in _BUILT_IN:
        raise ConfigError(f"rewards: {name!r} is unknown. There are {', '.join(_BUILT_IN)}.")
    return _BUILT_IN[name]


def _call(name: str, function: Callable[..., Any], task: Task, completion: str) -> Score:
    try:
        value = float(function(completion=completion, answer=task.answer))
    except Exception as error:  # noqa: BLE001 - a user's function may raise anything
        return Score(name, "1", None, f"{type(error).__name__}: {error}")
    return Score(name, "1", value) if math.isfinite(value) else Score(name, "1", None, str(value))

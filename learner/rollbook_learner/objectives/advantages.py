"""Advantages from a group's rewards: how much better than the rest each rollout is.

The estimators are GRPO's z-score (Shao et al., arXiv 2402.03300), the leave-one-out baseline of
RLOO (Ahmadian et al., arXiv 2402.14740), and the plain mean of Dr. GRPO (Liu et al., arXiv
2503.20783). GDPO (Liu et al., arXiv 2601.05242) normalises each reward before they are summed.
Records are thinned only afterwards, so the baseline is always the whole group's.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator, model_validator

from rollbook_core.errors import RunError, did_you_mean
from rollbook_core.plugins.loading import is_plugin, load_function
from rollbook_core.types import ANSWERED, AT_A_LIMIT, CUT_BY_A_LIMIT
from rollbook_learner.objectives.algorithm import RewardOptions

if TYPE_CHECKING:
    from rollbook_storage.queues.groups import Record

Values = NDArray[np.float64]


def mean(rewards: Values) -> Values:
    centred = rewards - rewards.mean()
    # Three rewards of 0.1 have a mean that is not quite 0.1, and must still give exactly 0.
    return np.where(np.abs(centred) <= 1e-12 * np.abs(rewards).max(), 0.0, centred)


def loo(rewards: Values) -> Values:
    return mean(rewards) * len(rewards) / (len(rewards) - 1)


def zscore(rewards: Values) -> Values:
    return mean(rewards) / float(rewards.std(ddof=1) + 1e-4)


ESTIMATORS: dict[str, Callable[[Values], Values]] = {"zscore": zscore, "loo": loo, "mean": mean}


class AdvantageOptions(RewardOptions):
    advantage_estimator: str = Field(
        "zscore", description=f"{', '.join(ESTIMATORS)}, or your own as `file.py:function`."
    )
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = Field(
        "sum_then_normalize", description="Normalise the sum of the rewards, or each apart."
    )
    adv_scaling: float = Field(1.0, gt=0, description="Multiplies advantages.")
    sign_clamp: bool = Field(False, description="Rewards over 0.5 never lose; others never gain.")
    reserve_context_error_count: int | None = Field(
        None, ge=0, description="Rollouts cut by a limit that a group keeps. Unset: all."
    )
    balance_sample: bool = Field(False, description="Even out right and wrong rollouts.")
    skip_non_positive_advantage: bool = Field(False, description="Leave out advantages ≤ 0.")
    minimal_advantage: float | None = Field(None, description="Leave out advantages below this.")
    resample_error_records: bool = Field(False, description="Sample again for failed scores.")

    @property
    def normalises_each_reward(self) -> bool:
        return self.multi_objective_aggregation == "normalize_then_sum"

    @model_validator(mode="after")
    def _can_normalise_apart(self) -> Self:
        if self.advantage_estimator in ("mean", "loo"):
            self.refuse_idle(["multi_objective_aggregation"], "advantage_estimator rescales")
        if self.normalises_each_reward:
            self.refuse_idle(["sign_clamp"], "multi_objective_aggregation is sum_then_normalize")
        return self

    @field_validator("advantage_estimator")
    @classmethod
    def _known_estimator(cls, name: str) -> str:
        return resolve_name(name, list(ESTIMATORS))


def resolve_name(name: str, known: Sequence[str]) -> str:
    """Return a built-in's own spelling, whatever the case and hyphens, or a user's function."""

    def plain(text: str) -> str:
        return text.lower().replace("-", "").replace("_", "")

    if is_plugin(name):
        return name
    if (found := {plain(each): each for each in known}.get(plain(name))) is None:
        hint = did_you_mean(name.upper(), known)
        raise ValueError(f"{name!r} is not {', '.join(known)} or file.py:function.{hint}")
    return found


def group_advantages(records: list[Record], options: AdvantageOptions) -> list[Record]:
    """Compare each record's reward with the rest of its group's."""
    rewards = [record.reward for record in records if record.reward is not None]
    if len(rewards) < max(2, len(records)):
        return leave_out(records, "too_few_scores")
    rewards = capped_at_limits(records, rewards)
    if max(rewards) - min(rewards) < options.min_reward_spread:
        return leave_out(records, "flat_group")
    is_apart = options.normalises_each_reward
    advantages = _estimate_apart(records, options) if is_apart else estimate(rewards, options)
    return [replace(r, advantage=a) for r, a in zip(records, advantages, strict=True)]


def thin_out(records: list[Record], options: AdvantageOptions, rng: Random) -> list[Record]:
    """Leave out, at random, the surplus of rollouts that were cut short, wrong or right."""
    if (count := options.reserve_context_error_count) is not None:
        cut = [r for r in records if not r.left_out and r.trajectory.ending in CUT_BY_A_LIMIT]
        records = _keep_at_random(records, cut, count, "limit_reached", rng)
    if options.balance_sample:
        wrong = [record for record in records if not record.left_out and record.reward == 0]
        right = [record for record in records if not record.left_out and record.reward != 0]
        fewer = min(len(wrong), len(right))
        records = _keep_at_random(records, wrong, fewer + 1, "balanced", rng)
        records = _keep_at_random(records, right, fewer + 2, "balanced", rng)
    return records


def capped_at_limits(records: list[Record], rewards: list[float]) -> list[float]:
    """An episode that hit a limit never ranks above one that answered.

    The rewarder sees to that too, but a group may gain rollouts after some have been scored.
    """
    pairs = [(r.trajectory.ending, reward) for r, reward in zip(records, rewards, strict=True)]
    cap = min((reward for ending, reward in pairs if ending in ANSWERED), default=math.inf)
    return [min(reward, cap) if ending in AT_A_LIMIT else reward for ending, reward in pairs]


def leave_out(records: list[Record], reason: str) -> list[Record]:
    return [replace(record, left_out=reason) for record in records]


def estimate(rewards: Sequence[float], options: AdvantageOptions) -> list[float]:
    name, scores = options.advantage_estimator, np.array(rewards, np.float64)
    estimator = load_function(name) if is_plugin(name) else ESTIMATORS[name]
    result = estimator(scores.copy())
    try:
        advantages = np.asarray(result, np.float64)
    except (TypeError, ValueError):
        advantages = np.zeros(0)
    if advantages.shape != scores.shape or not np.isfinite(advantages).all():
        raise RunError(
            f"objective.advantage_estimator: {name} must return a finite "
            f"number for each reward, but gave {result!r} for {list(rewards)}."
        )
    if options.sign_clamp:
        advantages = np.where(scores > 0.5, advantages.clip(min=0), advantages.clip(max=0))
    return [float(advantage) * options.adv_scaling for advantage in advantages]


def _estimate_apart(records: list[Record], options: AdvantageOptions) -> list[float]:
    """A function compares the rollouts that it scored, and says nothing of the others."""
    scored = defaultdict(list)
    for place, record in enumerate(records):
        for term in record.terms:
            scored[term.function, term.weight].append((place, term.value))
    sums = np.zeros(len(records))
    for (_, weight), pairs in scored.items():
        if len(pairs) > 1:
            places, values = zip(*pairs, strict=True)
            sums[list(places)] += weight * np.array(estimate(values, options))
    # An episode that hit a limit may have no terms, and then only its reward of 0 ranks it.
    for place, record in enumerate(records):
        if not record.terms:
            worst = min((s for s, r in zip(sums, records, strict=True) if r.terms), default=0)
            is_beaten = any((other.reward or 0) > (record.reward or 0) for other in records)
            sums[place] = worst - options.adv_scaling * is_beaten
    return [float(each) for each in mean(np.array(capped_at_limits(records, sums.tolist())))]


def _keep_at_random(
    records: list[Record], among: list[Record], count: int, reason: str, rng: Random
) -> list[Record]:
    surplus = {record.id for record in rng.sample(among, max(0, len(among) - count))}
    return [replace(r, left_out=reason) if r.id in surplus else r for r in records]

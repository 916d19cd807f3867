"""Which of a scored group's records are trained on. Each one left out gets a reason."""

import math
import random
from dataclasses import replace

from rollbook_core.types import (
    ANSWERED,
    AT_A_LIMIT,
    CUT_BY_A_LIMIT,
    FINISHED,
    NO_SCORE,
    Span,
    derive_seed,
)
from rollbook_learner.objectives.advantages import group_advantages, turn_advantage
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_storage.queues.groups import Group, Record

_RESAMPLING_ROUNDS = 2


def judge(group: Group, settings: ObjectiveSettings, seed: int, max_tokens: int | None) -> Group:
    """Return the group with its advantages, and a reason on every record that is left out."""
    # A group is judged afresh after a rollback or a rescoring.
    failed = [record for record in group.records if record.left_out == NO_SCORE]
    records = [
        replace(record, advantage=None, left_out=None)
        for record in group.records
        if record.left_out != NO_SCORE
    ]
    if settings.compares_pairs:
        records = _rank_pair(records, settings, max_tokens)
    else:
        chance = random.Random(derive_seed(seed, "selection", group.position, group.epoch))
        if settings.reads_rewards:
            records = _compare(records, settings)
        records = _reserve_limit_endings(records, settings.reserve_context_error_count, chance)
        if settings.balance_sample:
            records = _balance(records, chance)
        records = [_filter_turns(record, settings, max_tokens) for record in records]
    return replace(group, records=sorted(failed + records, key=lambda record: record.id))


def rollouts_to_resample(group: Group, group_size: int) -> int:
    """Return how many rollouts would make up for failed ones, while retries remain."""
    scored = sum(record.left_out != NO_SCORE for record in group.records)
    retries_left = group_size * (1 + _RESAMPLING_ROUNDS) - len(group.records)
    return max(0, min(group_size - scored, retries_left))


def why_not_trained(
    record: Record, turn: list[Span], settings: ObjectiveSettings, max_tokens: int | None
) -> str | None:
    """Return why one turn of a record stays mere context, or None if it is trained on."""
    span = turn[-1]
    if max_tokens is not None and span.stop > max_tokens:
        return "too_long"
    # These losses have no advantage by turn, which could keep a mistake from being encouraged.
    is_copied = settings.imitates or (settings.compares_pairs and record.advantage == 1)
    if not span.trained or (is_copied and span.is_mistake):
        return f"turn_{span.state}"
    if record.advantage is None:
        return None
    advantage = turn_advantage(record.advantage, span)
    if settings.drops_zero_advantage and advantage == 0:
        return "zero_advantage"
    if settings.skip_non_positive_advantage and advantage <= 0:
        return "non_positive_advantage"
    if settings.minimal_advantage is not None and advantage < settings.minimal_advantage:
        return "below_minimal_advantage"
    return None


def pair_score(record: Record, settings: ObjectiveSettings) -> float:
    assert record.reward is not None
    unfinished = record.trajectory.ending not in FINISHED
    return record.reward - (settings.missing_eos_penalty or 0) * unfinished


def _capped_at_limits(records: list[Record], rewards: list[float]) -> list[float]:
    """An episode that hit a limit never ranks above one that answered.

    The rewarder sees to that too, but a group may gain rollouts after some have been scored.
    """
    pairs = [(r.trajectory.ending, reward) for r, reward in zip(records, rewards, strict=True)]
    cap = min((reward for ending, reward in pairs if ending in ANSWERED), default=math.inf)
    return [min(reward, cap) if ending in AT_A_LIMIT else reward for ending, reward in pairs]


def _compare(records: list[Record], settings: ObjectiveSettings) -> list[Record]:
    rewards = [record.reward for record in records if record.reward is not None]
    if len(rewards) < max(2, len(records)):
        return _leave_out(records, "too_few_scores")
    rewards = _capped_at_limits(records, rewards)
    if max(rewards) - min(rewards) < settings.min_reward_spread:
        return _leave_out(records, "flat_group")
    advantages = group_advantages(rewards, settings)
    return [replace(r, advantage=a) for r, a in zip(records, advantages, strict=True)]


def _rank_pair(
    records: list[Record], settings: ObjectiveSettings, most: int | None
) -> list[Record]:
    """Give the chosen record an advantage of 1 and the other -1.

    A tie goes to an episode that answered over one that hit a limit, and else to the policy.
    """
    if len(records) != 2:
        return _leave_out(records, "too_few_scores")
    own, other = sorted(records, key=lambda record: record.trajectory.origin == "reference")
    scores = _capped_at_limits([own, other], [pair_score(each, settings) for each in (own, other)])
    margin = scores[0] - scores[1]
    if abs(margin) < settings.min_reward_spread:
        return _leave_out(records, "flat_group")
    if margin == 0 and settings.drops_zero_advantage:
        return _leave_out(records, "zero_advantage")
    gave_up = own.trajectory.ending in AT_A_LIMIT and other.trajectory.ending in ANSWERED
    sign = 1.0 if margin >= 0 and not gave_up else -1.0
    pair = [replace(own, advantage=sign), replace(other, advantage=-sign)]
    reasons = filter(None, (_why_nothing_is_trained(record, settings, most) for record in pair))
    return _leave_out(records, reason) if (reason := next(reasons, None)) else pair


def _reserve_limit_endings(
    records: list[Record], count: int | None, chance: random.Random
) -> list[Record]:
    if count is None:
        return records
    cut = [r for r in records if not r.left_out and r.trajectory.ending in CUT_BY_A_LIMIT]
    return _keep_at_random(records, cut, count, "limit_reached", chance)


def _balance(records: list[Record], chance: random.Random) -> list[Record]:
    wrong = [record for record in records if not record.left_out and record.reward == 0]
    right = [record for record in records if not record.left_out and record.reward != 0]
    fewer = min(len(wrong), len(right))
    records = _keep_at_random(records, wrong, fewer + 1, "balanced", chance)
    return _keep_at_random(records, right, fewer + 2, "balanced", chance)


def _keep_at_random(
    records: list[Record], among: list[Record], count: int, reason: str, chance: random.Random
) -> list[Record]:
    surplus = {record.id for record in chance.sample(among, max(0, len(among) - count))}
    return [replace(r, left_out=reason) if r.id in surplus else r for r in records]


def _filter_turns(record: Record, settings: ObjectiveSettings, most: int | None) -> Record:
    reason = record.left_out or _why_nothing_is_trained(record, settings, most)
    return replace(record, left_out=reason)


def _why_nothing_is_trained(
    record: Record, settings: ObjectiveSettings, most: int | None
) -> str | None:
    turns = (turn for row in record.trajectory.rows for turn in row.as_trained().turns)
    reasons = [why_not_trained(record, turn, settings, most) for turn in turns]
    return reasons[-1] if all(reasons) else None


def _leave_out(records: list[Record], reason: str) -> list[Record]:
    return [replace(record, left_out=reason) for record in records]

"""Which of a scored group's records and turns are trained on. Each left out gets a reason."""

import random
from dataclasses import replace

from rollbook_core.types import NO_SCORE, NO_TEACHER_SCORE, Span, derive_seed
from rollbook_learner.objectives.advantages import leave_out
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_storage.queues.groups import Group, Record

_RESAMPLING_ROUNDS = 2


def assign_advantages(
    group: Group, settings: ObjectiveSettings, seed: int, max_tokens: int | None
) -> Group:
    """Return the group with its advantages, and a reason on every record that is left out."""
    failed = [record for record in group.records if record.left_out == NO_SCORE]
    # After a rollback or a rescoring, a group comes here again.
    scored = [
        replace(record, advantage=None, turn_advantages=None, left_out=None)
        for record in group.records
        if record.left_out != NO_SCORE
    ]
    if not scored:
        return group
    rng = random.Random(derive_seed(seed, "selection", group.position, group.epoch))
    records = [
        replace(each, left_out=each.left_out or _why_no_turn_is_trained(each, settings, max_tokens))
        for each in settings.algorithm.assign_advantages(scored, rng)
    ]
    reasons = [record.left_out for record in records if record.left_out]
    if settings.algorithm.trains_on_pairs and reasons:
        records = leave_out(scored, reasons[0])
    return replace(group, records=sorted(failed + records, key=lambda record: record.id))


def rollouts_to_resample(group: Group, group_size: int) -> int:
    """Return how many rollouts would make up for failed ones, while retries remain."""
    scored = sum(record.left_out != NO_SCORE for record in group.records)
    retries_left = group_size * (1 + _RESAMPLING_ROUNDS) - len(group.records)
    return max(0, min(group_size - scored, retries_left))


def turn_advantage(record: Record, span: Span) -> float:
    """A malformed or repeated turn is never encouraged, however well the rollout ended."""
    by_turn = record.turn_advantages
    advantage = by_turn[span.turn - 1] if by_turn else record.advantage or 0.0
    return min(advantage, 0.0) if span.is_mistake else advantage


def why_not_trained(
    record: Record, turn: list[Span], settings: ObjectiveSettings, max_tokens: int | None
) -> str | None:
    """Return why one turn of a record stays mere context, or None if it is trained on."""
    span, algorithm = turn[-1], settings.algorithm
    if max_tokens is not None and span.stop > max_tokens:
        return "too_long"
    if not span.trained or (span.is_mistake and algorithm.imitates(record)):
        return f"turn_{span.state}"
    if not any(each.was_chosen.any() for each in turn):
        return "turn_forced"
    if record.advantage is None:
        return None
    advantage = turn_advantage(record, span)
    if algorithm.drops_zero_advantage and advantage == 0:
        return "zero_advantage"
    if settings.skip_non_positive_advantage and advantage <= 0:
        return "non_positive_advantage"
    if settings.minimal_advantage is not None and advantage < settings.minimal_advantage:
        return "below_minimal_advantage"
    return None


def _why_no_turn_is_trained(
    record: Record, settings: ObjectiveSettings, max_tokens: int | None
) -> str | None:
    if settings.algorithm.teaching() and not (record.teacher and record.teacher.tokens):
        return NO_TEACHER_SCORE
    turns = (turn for row in record.trajectory.rows for turn in row.as_trained().turns)
    reasons = [why_not_trained(record, turn, settings, max_tokens) for turn in turns]
    return reasons[-1] if all(reasons) else None

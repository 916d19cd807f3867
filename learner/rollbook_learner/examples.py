"""From groups with their advantages to the rows and tokens that are trained on."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rollbook_core.teaching import TokenScores
from rollbook_core.types import PLAIN, Experts, Floats, Ids, Row, Sampling, Span
from rollbook_learner.objectives.selection import turn_advantage, why_not_trained
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_storage.queues.groups import Group, Record


@dataclass(frozen=True, eq=False)
class Example:
    """A row, ending at its last trained token. Other arrays have an entry per trained token."""

    group: Group
    record: Record
    tokens: Ids
    sampling: Sampling  # only what shapes the distribution
    positions: NDArray[np.int64]
    turn_starts: NDArray[np.int64]
    behaviour_logprobs: Floats  # NaN where nobody sampled the token
    advantages: Floats
    ages: NDArray[np.int64]
    on_policy: NDArray[np.bool_]  # sampled from the very distribution that the learner now has
    experts: Experts | None = None  # to replay, for every token but the last
    teacher: TokenScores | None = None
    shows_drift: bool = True  # the policy sampled it, under `sampling` and `masks`
    masks: list[bytes | None] | None = None  # the tokens that a grammar allowed

    @property
    def targets(self) -> Ids:
        """[tokens, 1 + k] ids to score: each trained token, then its teacher's likeliest."""
        trained = self.tokens[self.positions][:, None]
        return np.hstack([trained, self.teacher.top_ids]) if self.teacher else trained

    @cached_property
    def prefix_keys(self) -> Ids:
        """An id for each token that is run. Rows share a prefix as far as these are equal.

        A token that was routed differently has another state, so its experts are part of its id.
        """
        tokens = self.tokens[:-1]  # the last is predicted, never fed in
        if self.experts is None:
            return tokens
        routes = np.array([zlib.crc32(each) for each in np.ascontiguousarray(self.experts)])
        return tokens ^ (routes << 31)


def examples_of(
    group: Group,
    settings: ObjectiveSettings,
    ages: Mapping[int, int],
    max_tokens: int | None = None,
    *,
    replays: bool = False,
) -> list[Example]:
    """Return a group's rows that have a token to train on. `ages` is by policy version."""
    found = (
        _example(group, record, row, settings, ages, max_tokens, replays)
        for record in group.records
        if record.left_out is None
        for row in record.trajectory.rows
    )
    return [example for example in found if example is not None]


def count_long_turns(groups: Sequence[Group], max_tokens: int | None) -> int:
    rows = (row for group in groups for record in group.records for row in record.trajectory.rows)
    ends = (turn[-1].stop for row in rows for turn in row.as_trained().turns)
    return sum(end > max_tokens for end in ends) if max_tokens else 0


def _example(
    group: Group,
    record: Record,
    row: Row,
    settings: ObjectiveSettings,
    ages: Mapping[int, int],
    max_tokens: int | None,
    replays: bool,
) -> Example | None:
    rows = record.trajectory.rows
    sampled_before = sum(each.sampled_tokens for each in rows[: rows.index(row)])
    saw_the_same, row = row.unhinted is None, row.as_trained()
    turns = [turn for turn in row.turns if not why_not_trained(record, turn, settings, max_tokens)]
    if not turns:
        return None
    # A token that a grammar forced is only context. It counts towards no length or mean.
    spans = [span for turn in turns for span in turn]
    lengths = [int(span.was_chosen.sum()) for span in spans]
    positions = np.concatenate([span.start + np.flatnonzero(span.was_chosen) for span in spans])
    length = int(positions[-1]) + 1
    sampled = replace(
        record.trajectory.sampling, max_new_tokens=0, stop_token_ids=(), top_logprobs=0
    )
    applies = settings.algorithm.applies_sampling_settings
    sampling, is_constrained = sampled if applies else PLAIN, any(span.allowed for span in spans)
    is_ours = record.trajectory.origin == "policy"
    token_ages = np.repeat([ages[span.version] if is_ours else 0 for span in spans], lengths)
    advantages = [turn_advantage(record, span) for span in spans]
    shows_drift = is_ours and sampling == sampled and (applies or not is_constrained)
    on_policy = (token_ages == 0) & (shows_drift and saw_the_same)
    experts = None
    if replays and is_ours and row.experts is not None and len(row.experts) == len(row.tokens) - 1:
        experts = row.experts[: length - 1]
        # After an update the sampler routed the context anew, and the record has the old choice.
        on_policy &= np.repeat([span.version == row.spans[0].version for span in spans], lengths)
    teacher = None
    if record.teacher and record.teacher.tokens:
        teacher = record.teacher.tokens[
            sampled_before + row.sampled_positions.searchsorted(positions)
        ]
    return Example(
        group,
        record,
        tokens=row.tokens[:length],
        sampling=sampling,
        positions=positions,
        turn_starts=np.repeat([turn[0].start for turn in turns for _ in turn], lengths),
        behaviour_logprobs=np.concatenate([span.logprobs[span.was_chosen] for span in spans]),
        advantages=np.repeat(advantages, lengths).astype(np.float32),
        ages=token_ages,
        on_policy=on_policy,
        experts=experts,
        teacher=teacher,
        shows_drift=shows_drift,
        masks=[m for span in spans for m in _masks(span)] if applies and is_constrained else None,
    )


def _masks(span: Span) -> Sequence[bytes | None]:
    if span.allowed is None:
        return [None] * len(span.logprobs)
    distinct = [bits.tobytes() for bits in span.allowed.bits]
    return [distinct[line] for line in span.allowed.lines[span.was_chosen]]

"""Which reward function gave a behaviour its advantage.

A policy gradient compares the rollouts of one task, so only groups that have rollouts both with and
without the behaviour say anything. In each, a function's *difference* is its weight times its mean
score with the behaviour, less the same without. The differences add up to that of the reward. Each
group is one sample. A function that only scores some tasks higher than others gets no credit.

The scores are those that trained: of the versions and with the weights of the step's config. After
a rescoring those are no longer the ones that count, and today's are given beside them.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rollbook.analysis.intervals import Interval, interval_of
from rollbook_core.types import ENDING, NO_SCORE, Score
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queries import trace
from rollbook_storage.queries.trace import GroupCount, Outcome
from rollbook_storage.store import Run

_MOST_GROUPS = 5000  # beyond that, an even sample


@dataclass(frozen=True)
class FunctionCredit:
    function: str
    version: str
    weight: float | None  # None if it is not on record; the difference is then unweighted
    groups: int  # those that it scored
    difference: Interval


@dataclass(frozen=True)
class Credit:
    groups: int  # with rollouts of both kinds
    cause: str | None  # the function that paid most, if any clearly did
    advantage: Interval | None  # the difference in the advantages that were stored
    functions: list[FunctionCredit]  # as they trained, by how much each paid
    rescored: list[FunctionCredit]  # by the scores that count now, if those are others


class _Term(NamedTuple):
    function: str
    version: str
    weight: float | None


_Terms = dict[_Term, float]  # of one rollout's reward


def weights_in(config: JsonObject) -> dict[str, float]:
    """Return the rewards' weights by the names that their scores have."""
    return {each.get("label") or each["name"]: each["weight"] for each in config.get("rewards", ())}


def present_weights(run: Run) -> dict[str, float]:
    """Those of the scores that count. `rollbook rescore` records them in the identity alone."""
    row = run.row()
    configured = row.config.get("rewards", ())
    listed = row.identity.get("rewards")
    if listed is None:
        return weights_in(row.config)
    labels = defaultdict(list)
    for each in configured:
        labels[each["name"]].append(each.get("label") or each["name"])
    return {labels[name].pop(0) if labels[name] else name: weight for name, weight, *_ in listed}


def credit_for(run: Run, counts: Sequence[GroupCount]) -> Credit:
    mixed = [each for each in counts if 0 < len(each.matches) < each.rollouts]
    stride = max(1, math.ceil(len(mixed) / _MOST_GROUPS))
    sample = {each.group_id: each for each in mixed[::stride]}
    configs, weights_now = trace.configs_by_step(run), present_weights(run)
    trained: list[_Terms] = []
    today: list[_Terms] = []
    advantages, is_rescored = [], False
    for group_id, outcomes in trace.outcomes(run, list(sample)):
        shown = set(sample[group_id].matches)
        config, versions = configs[sample[group_id].step]
        weights = weights_in(config)
        used = [each for each in outcomes if each.left_out != NO_SCORE]
        then = {o.trajectory_id: _terms(_as_trained(o, versions), weights) for o in used}
        now = {o.trajectory_id: _terms(_counted(o), weights_now) for o in outcomes}
        is_rescored |= any(now[key] != terms for key, terms in then.items())
        if differences := _differences(now, shown):
            today.append(differences)
        if differences := _differences(then, shown):
            trained.append(differences)
            advantages.append(_advantage(used, shown))
    functions = _by_function(trained)
    # Flat groups have no advantages and count as 0. Preference losses never have any.
    has_advantages = any(each is not None for each in advantages)
    advantage = interval_of([each or 0.0 for each in advantages]) if has_advantages else None
    gain = advantage.mean if advantage else sum(sum(each.values()) for each in trained)
    paying = [each.function for each in functions if (each.difference.low or 0) > 0]
    cause = paying[0] if paying and gain > 0 else None
    rescored = _by_function(today) if is_rescored else []
    return Credit(len(trained), cause, advantage, functions, rescored)


def _counted(outcome: Outcome) -> list[Score]:
    return [score for score, counts in outcome.scores if counts]


def _as_trained(outcome: Outcome, versions: Mapping[str, str] | None) -> list[Score]:
    if not versions:  # a step from before they were recorded
        return _counted(outcome)
    return [
        score
        for score, counts in outcome.scores
        if versions.get(score.function) == score.version or (score.function == ENDING and counts)
    ]


def _terms(scores: Sequence[Score], weights: Mapping[str, float]) -> _Terms | None:
    """Return the terms of a rollout's reward, or None if it has none."""
    terms, ending = {}, None
    for score in scores:
        weight = weights.get(score.function)
        if score.error is not None and weight != 0:
            return None
        if score.function == ENDING:
            ending = score
        elif score.value is not None:
            value = score.value if weight is None else weight * score.value
            terms[_Term(score.function, score.version, weight)] = value
    if ending is not None and ending.value is not None:  # it replaced the sum of the others
        terms[_Term(ENDING, ending.version, 1.0)] = ending.value - sum(terms.values())
    return terms or None


def _differences(by_id: Mapping[int, _Terms | None], shown: Collection[int]) -> _Terms | None:
    having = [terms for key, terms in by_id.items() if terms and key in shown]
    lacking = [terms for key, terms in by_id.items() if terms and key not in shown]
    if not (having and lacking):
        return None
    return {
        term: _gap([each.get(term, 0) for each in having], [each.get(term, 0) for each in lacking])
        for term in set().union(*having, *lacking)
    }


def _advantage(outcomes: Sequence[Outcome], shown: Collection[int]) -> float | None:
    known = {each.trajectory_id: each.advantage for each in outcomes if each.advantage is not None}
    having = [value for key, value in known.items() if key in shown]
    lacking = [value for key, value in known.items() if key not in shown]
    return _gap(having, lacking) if having and lacking else None


def _gap(having: Sequence[float], lacking: Sequence[float]) -> float:
    """Three scores of 0.1 have a mean that is not quite 0.1, and must still give exactly 0."""
    first, second = fmean(having), fmean(lacking)
    return 0.0 if abs(first - second) <= 1e-12 * abs(first) else first - second


def _by_function(groups: Sequence[_Terms]) -> list[FunctionCredit]:
    samples = defaultdict(list)
    for differences in groups:
        for term, difference in differences.items():
            samples[term].append(difference)
    by_total = sorted(samples, key=lambda term: (-sum(samples[term]), term[:2]))
    return [FunctionCredit(*t, len(samples[t]), interval_of(samples[t])) for t in by_total]

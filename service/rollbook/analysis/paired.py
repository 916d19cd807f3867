"""What changed between two evaluations, task by task.

Tasks differ far more than two policies do, so each task is compared with itself, and the interval
is that of the mean of those differences. A task is one sample, however many rollouts it had.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, zip_longest
from statistics import fmean

from rollbook.analysis.comparable import Rewards, why_not_comparable
from rollbook.analysis.credit import present_weights
from rollbook.analysis.intervals import Interval, interval_of
from rollbook.output.terminal import counted, question
from rollbook_core.types import ENDING
from rollbook_storage.db.columns import storable
from rollbook_storage.queries import comparison
from rollbook_storage.queries.comparison import EvaluatedTask
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.runs.pass_rules import rules_of
from rollbook_storage.store import Run

BEHAVIOUR = "behaviour"  # the name of its rate among the metrics
_EXCERPT = 300  # characters
_ROUNDING = 1e-9

_Pair = tuple[EvaluatedTask, EvaluatedTask]


@dataclass(frozen=True)
class Evaluation:
    label: str
    run: Run
    row: RowDict  # of the `evals` view
    shares: Mapping[int, float]  # of each group's rollouts that show the behaviour, if one is given

    def rewards(self) -> Rewards:
        versions = comparison.counted_versions(self.run, self.row["eval_id"])
        return Rewards(versions, present_weights(self.run))


@dataclass(frozen=True)
class Measure:
    name: str
    tasks: int  # those that have it on both sides, which both means are over
    baseline: float | None
    other: float | None
    difference: Interval | None  # the other less the baseline
    note: str | None  # why there is no difference


@dataclass(frozen=True)
class Flip:
    prompt: str
    baseline: float
    other: float
    baseline_group_id: int
    other_group_id: int
    baseline_completion: str
    other_completion: str


@dataclass(frozen=True)
class Paired:
    eval_set: str
    baseline: str
    other: str
    baseline_step: int
    other_step: int
    baseline_eval_id: int
    other_eval_id: int
    tasks: int  # that both have
    notes: list[str]
    measures: list[Measure]
    flipped_by: str | None  # the measure that `better`, `worse` and `flips` are of
    better: int
    worse: int
    flips: list[Flip]  # the largest changes, worse and better in turn


def pair_up(baseline: Evaluation, other: Evaluation, most_flips: int) -> Paired:
    sides = baseline, other
    matcher = comparison.task_matcher(baseline.run)
    first, second = (comparison.evaluated_tasks(e.run, e.row["eval_id"], matcher) for e in sides)
    for side, tasks in zip(sides, (first, second), strict=True):
        for task in tasks.values():
            if task.group_id in side.shares:
                task.values[BEHAVIOUR] = side.shares[task.group_id]
    pairs = [(task, second[key]) for key, task in first.items() if key in second]
    rewards = [each.rewards() for each in sides]
    names = {name for pair in pairs for task in pair for name in task.values}
    of_passes, measures = _why_passes_differ(sides, pairs, rewards), []
    for name in sorted(names - {f"reward/{ENDING}"}, key=metric_order):
        why_not = of_passes if name.startswith("pass@") else why_not_comparable(name, rewards)
        measures.append(_measure(name, pairs, why_not))
    compared = {each.name for each in measures if each.difference}
    paying = [name for name in rewards[0].weighted if rewards[0].weights.get(name, 1) > 0]
    choices = ["reward", *(f"reward/{name}" for name in paying), BEHAVIOUR]
    flipped_by = next((name for name in choices if name in compared), None)
    worse, better = _changed(flipped_by, pairs) if flipped_by else ([], [])
    in_turn = [pair for pair in chain(*zip_longest(worse, better)) if pair][:most_flips]
    notes = _other_settings(baseline.row, other.row)
    if len(pairs) < max(len(first), len(second)):
        have = f"{counted(len(first), 'task')} and {other.label} has {len(second):,}"
        notes.insert(0, f"{baseline.label} has {have}. They have {len(pairs):,} in common.")
    return Paired(
        eval_set=baseline.row["eval_set"],
        baseline=baseline.label,
        other=other.label,
        baseline_step=baseline.row["step"],
        other_step=other.row["step"],
        baseline_eval_id=baseline.row["eval_id"],
        other_eval_id=other.row["eval_id"],
        tasks=len(pairs),
        notes=notes,
        measures=measures,
        flipped_by=flipped_by,
        better=len(better),
        worse=len(worse),
        flips=[_flip(flipped_by, pair, baseline.run, other.run) for pair in in_turn if flipped_by],
    )


def metric_order(name: str) -> tuple[int, int, str]:
    """The behaviour, the rewards, pass@k by k, and then the rest."""
    if name.startswith("pass@"):
        return 2, int(name.removeprefix("pass@")), name
    return 0 if name == BEHAVIOUR else 1 if name.startswith("reward") else 3, 0, name


def _why_passes_differ(
    sides: Sequence[Evaluation], pairs: Sequence[_Pair], rewards: Sequence[Rewards]
) -> str | None:
    first, second = (
        _deciding_rules(side.run, [pair[place] for pair in pairs])
        for place, side in enumerate(sides)
    )
    if first != second:
        return "other functions or thresholds decide a pass"
    deciding = [f"reward/{function}" for function, _ in first] or ["reward"]
    return next(filter(None, (why_not_comparable(each, rewards) for each in deciding)), None)


def _deciding_rules(run: Run, tasks: Sequence[EvaluatedTask]) -> list[tuple[str, float]]:
    """A later rule decides only for the tasks that the earlier ones do not score."""
    undecided, found = [task for task in tasks if "pass@1" in task.values], []
    for _, same_place in groupby(rules_of(run), key=lambda rule: rule.place):
        if undecided:
            rules = [(rule.function, rule.threshold) for rule in same_place]
            names = {f"reward/{function}" for function, _ in rules}
            undecided = [task for task in undecided if names.isdisjoint(task.values)]
            found += rules
    return found


def _measure(name: str, pairs: Sequence[_Pair], why_not: str | None) -> Measure:
    values = [(a.values.get(name), b.values.get(name)) for a, b in pairs]
    both = [(a, b) for a, b in values if a is not None and b is not None]
    if not both:
        own = ([each for each in side if each is not None] for side in zip(*values, strict=True))
        first, second = (fmean(side) if side else None for side in own)
        return Measure(name, 0, first, second, None, "no task has it on both sides")
    difference = None if why_not else interval_of([b - a for a, b in both])
    first, second = map(fmean, zip(*both, strict=True))
    return Measure(name, len(both), first, second, difference, why_not)


def _changed(name: str, pairs: Sequence[_Pair]) -> tuple[list[_Pair], list[_Pair]]:
    """Return the tasks that got worse and better, by how much. Less of a behaviour is better."""

    def gain(pair: _Pair) -> float:
        change = pair[1].values[name] - pair[0].values[name]
        return -change if name == BEHAVIOUR else change

    known = [pair for pair in pairs if name in pair[0].values and name in pair[1].values]
    known.sort(key=lambda pair: -abs(gain(pair)))
    return [p for p in known if gain(p) < -_ROUNDING], [p for p in known if gain(p) > _ROUNDING]


def _flip(name: str, pair: _Pair, baseline: Run, other: Run) -> Flip:
    """The rollouts shown are the best of the higher side and the worst of the lower."""
    first, second = pair
    function = name.removeprefix("reward/") if name.startswith("reward/") else None
    rose = second.values[name] > first.values[name]
    return Flip(
        _excerpt(storable(question(first.prompt))),
        first.values[name],
        second.values[name],
        first.group_id,
        second.group_id,
        _excerpt(comparison.completion_in(baseline, first.group_id, function, best=not rose)),
        _excerpt(comparison.completion_in(other, second.group_id, function, best=rose)),
    )


def _excerpt(text: str) -> str:
    """An answer is at the end, so the middle goes."""
    half = _EXCERPT // 2
    return text if len(text) <= _EXCERPT else f"{text[:half]}…{text[-half:]}"


def _other_settings(baseline: RowDict, other: RowDict) -> list[str]:
    first, second = (json.loads(row["settings"] or "{}") for row in (baseline, other))
    changes = [
        f"{key} {json.dumps(first.get(key))} → {json.dumps(second.get(key))}"
        for key in sorted(first | second)
        if first.get(key) != second.get(key)
    ]
    note = (
        f"They were sampled differently, which is part of every difference: {', '.join(changes)}."
    )
    return [note] if changes else []

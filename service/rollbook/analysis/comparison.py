"""Comparing runs, or steps of runs: their curves, their settings and their held-out tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.analysis.comparable import Rewards, why_not_comparable
from rollbook.analysis.credit import present_weights, weights_in
from rollbook.analysis.paired import BEHAVIOUR, Evaluation, Paired, metric_order, pair_up
from rollbook.analysis.trace import rates_by_evaluation, rates_by_step
from rollbook.config.effects import flatten
from rollbook_core.errors import DataError
from rollbook_core.redaction import without_keys
from rollbook_core.types import ENDING
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queries import comparison, curves, history, reports, trace
from rollbook_storage.queries.behaviour import Behaviour
from rollbook_storage.queries.comparison import Points
from rollbook_storage.queries.conditions import TimeLimit
from rollbook_storage.runs.configs import config_spans
from rollbook_storage.store import Run

MOST_SIDES = 8
_OWN_KEYS = ("run.name", "run.dir", "run.parent", "run.parent_step", "rewards")
# A file may change under its name, and the run's identity has a digest of each of these.
_BY_CONTENT = ("data.train", "model.name", "model.adapter")
_HOW_TO_COMPARE = (
    "The rewards differ, so only functions with the same version are compared, and a version "
    "covers its function's whole file. To compare held-out totals, give all the runs the same "
    "rewards with `rollbook rescore`, which keeps the old scores."
)


@dataclass(frozen=True)
class Side:
    label: str
    run: str
    step: int
    parent: str | None
    parent_step: int | None


@dataclass(frozen=True)
class Series:
    label: str
    points: Points


@dataclass(frozen=True)
class Curves:
    name: str
    eval_set: str | None  # None for training rollouts
    comparable: bool
    note: str | None  # why not
    series: list[Series]


@dataclass(frozen=True)
class Setting:
    key: str
    values: list[Any]  # one for each side


@dataclass(frozen=True)
class Comparison:
    sides: list[Side]  # the first is the baseline
    curves: list[Curves]
    settings: list[Setting]  # those that differ
    held_out: list[Paired]  # each other side against the baseline, on each set
    notes: list[str]


def compare_runs(
    labels: Sequence[str],
    find_run: Callable[[str], Run],
    behaviour: Behaviour | None,
    *,
    flips: int,
    seconds: float,
) -> Comparison:
    """Each label is `RUN` or `RUN@STEP`."""
    if not 2 <= len(labels) <= MOST_SIDES:
        raise DataError(f"Name 2 to {MOST_SIDES} runs to compare, or steps as RUN@STEP.")
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise DataError(f"{twice[0]} is named twice. For two steps of one run, write RUN@STEP.")
    keys = dict.fromkeys(_split(label)[0] for label in labels)
    runs = {key: _RunData(find_run(key)) for key in keys}
    sides = [_SideData(label, runs[_split(label)[0]]) for label in labels]
    if behaviour is not None:
        limit = TimeLimit(seconds)
        for each in runs.values():
            each.count(behaviour, limit)
    notes = [note for side in sides for note in side.notes]
    held_out = []
    for other in sides[1:]:
        found = _matched_sets(sides[0], other, notes)
        held_out += [pair_up(first, second, flips) for first, second in found]
    if any(m.name == "reward" and m.tasks and m.note for pair in held_out for m in pair.measures):
        notes.append(_HOW_TO_COMPARE)
    if len({side.data.identity.get("data.train") for side in sides}) > 1:
        notes.append("The runs train on different tasks, and their training curves show that too.")
    return Comparison(
        sides=[side.summary for side in sides],
        curves=[*_training_curves(sides), *_held_out_curves(sides)],
        settings=_differing([side.settings() for side in sides]),
        held_out=held_out,
        notes=notes,
    )


def _split(label: str) -> tuple[str, int | None]:
    key, at, step = label.rpartition("@")
    if not at or "/" in step:  # a folder's path may have an @
        return label, None
    if not (step.isascii() and step.isdigit() and len(step) < 10):
        raise DataError(f"{label[:200]}: what follows the @ must be a step's number.")
    return key, int(step)


class _RunData:
    """What is read once for a run, however many of its steps are compared."""

    def __init__(self, run: Run) -> None:
        stored = run.row()
        self.run, self.identity = run, stored.identity
        origin = {"parent": stored.parent, "parent_step": stored.parent_step}
        self.row = history.one_run(run) | origin
        self.evaluations = [row for row in reports.evals(run) if row["tasks"]]
        self.on_curve = curves.by_set(self.evaluations)
        self.training = comparison.training_curves(run)
        self.held_out: dict[tuple[str, str], Points] = {}  # by set and name
        self.shares: dict[int, float] = {}
        for eval_set, curve in curves.comparable_curves(run, self.evaluations).items():
            self.held_out[eval_set, "reward"] = [(each.step, each.reward) for each in curve.points]
        ids = [row["eval_id"] for rows in self.on_curve.values() for row in rows]
        for name, by_id in comparison.held_out_curves(run, ids).items():
            for eval_set, rows in self.on_curve.items():
                points = [(r["step"], by_id[r["eval_id"]]) for r in rows if r["eval_id"] in by_id]
                self.held_out[eval_set, name] = points

    def count(self, behaviour: Behaviour, limit: TimeLimit) -> None:
        ids = [row["eval_id"] for row in self.evaluations]
        counts = trace.count_behaviour(self.run, behaviour, ids, limit)
        self.shares |= {each.group_id: len(each.matches) / each.rollouts for each in counts}
        self.training[BEHAVIOUR] = [(each.step, each.rate) for each in rates_by_step(counts)]
        for eval_set, rows in self.on_curve.items():
            rates = rates_by_evaluation(counts, rows)
            self.held_out[eval_set, BEHAVIOUR] = [(each.step, each.rate) for each in rates]


class _SideData:
    """A run up to a step."""

    def __init__(self, label: str, data: _RunData) -> None:
        key, self._asked_step = _split(label)
        row, self.label, self.data = data.row, label, data
        self.step: int = row["step"] if self._asked_step is None else self._asked_step
        first_step = row["parent_step"] or 0
        if self.step > row["step"]:
            raise DataError(f"{label}: the run has only got to step {row['step']}.")
        if self.step < first_step:
            raise DataError(
                f"{label}: the run was branched at step {first_step}. "
                f"Name its parent, as {row['parent']}@{self.step}."
            )
        self.summary = Side(label, key, self.step, row["parent"], row["parent_step"])
        # A branch also has the spans of its parent.
        self._spans = [s for s in config_spans(data.run, self.step) if s.last_step > first_step]
        self.evaluations = self._choose_evaluations()
        self.notes = [] if self.evaluations else [self._why_no_evaluation()]

    def until_step(self, points: Points) -> Series:
        return Series(self.label, [point for point in points if point[0] <= self.step])

    def trained_rewards(self) -> list[Rewards]:
        """A step's metrics keep the scores that trained it, whatever was rescored since."""
        found = []
        for span in self._spans:
            weights = weights_in(span.config)
            # Steps of an earlier release, which can be vouched for only within their own run.
            unrecorded = dict.fromkeys(weights, f"unrecorded in {self.summary.run}")
            found.append(Rewards(span.reward_versions or unrecorded, weights))
        return found

    def settings(self) -> JsonObject:
        """Those that trained its last step, or else those of the run's latest start."""
        config, versions = self.data.row["config"], self.data.identity.get("reward_versions")
        if self._spans:
            config, versions = self._spans[-1].config, self._spans[-1].reward_versions
        config = without_keys(config)  # an earlier release may have stored some
        found = {key: value for key, value in flatten(config).items() if key not in _OWN_KEYS}
        for reward in config.get("rewards", ()):
            label = reward.get("label") or reward["name"]
            described = reward | {"version": (versions or {}).get(label), "label": None}
            found |= {f"rewards.{label}.{key}": value for key, value in described.items()}
        return found | {f"{key} (content)": self.data.identity.get(key) for key in _BY_CONTENT}

    def _choose_evaluations(self) -> dict[str, Evaluation]:
        """By set: that of the step if one is named, and else the last on the curve."""
        data = self.data
        rows = {name: on_curve[-1] for name, on_curve in data.on_curve.items()}
        if self._asked_step is not None:
            at_step = [row for row in data.evaluations if row["step"] == self.step]
            rows = {row["eval_set"]: row for row in sorted(at_step, key=lambda r: r["on_curve"])}
        return {n: Evaluation(self.label, data.run, row, data.shares) for n, row in rows.items()}

    def _why_no_evaluation(self) -> str:
        steps = {row["step"] for row in self.data.evaluations}
        if not steps:
            return f"{self.label} has no evaluation. `rollbook eval` makes one."
        nearest = sorted(sorted(steps, key=lambda step: abs(step - self.step))[:4])
        return (
            f"{self.label} has no evaluation at step {self.step}. The nearest are at "
            f"{', '.join(map(str, nearest))}. `rollbook eval --step` evaluates a kept step."
        )


def _matched_sets(
    baseline: _SideData, other: _SideData, notes: list[str]
) -> list[tuple[Evaluation, Evaluation]]:
    """Sets go by name. Where each side has only one, its tasks decide, whatever it is called."""
    first, second = baseline.evaluations, other.evaluations
    if len(first) == len(second) == 1:
        return list(zip(first.values(), second.values(), strict=True))
    if first and second and (alone := sorted(first.keys() ^ second.keys())):
        notes.append(f"Only one of {baseline.label} and {other.label} has: {', '.join(alone)}.")
    return [(first[name], second[name]) for name in first if name in second]


def _training_curves(sides: Sequence[_SideData]) -> list[Curves]:
    rewards = [each for side in sides for each in side.trained_rewards()]
    names = {name for side in sides for name in side.data.training} - {f"reward/{ENDING}"}
    return [
        _curves(name, None, rewards, [s.until_step(s.data.training.get(name, [])) for s in sides])
        for name in sorted(names, key=metric_order)
    ]


def _held_out_curves(sides: Sequence[_SideData]) -> list[Curves]:
    found = []
    for eval_set in dict.fromkeys(name for side in sides for name in side.data.on_curve):
        having = [side for side in sides if eval_set in side.data.on_curve]
        lasts = [(side.data.run, side.data.on_curve[eval_set][-1]["eval_id"]) for side in having]
        rewards = [Rewards(comparison.counted_versions(*e), present_weights(e[0])) for e in lasts]
        are_alike = all(
            curves.conditions(*each)[:2] == curves.conditions(*lasts[0])[:2] for each in lasts
        )
        note = None if are_alike else "the tasks or the sampling settings differ"
        names = {name for side in having for key, name in side.data.held_out if key == eval_set}
        for name in sorted(names - {f"reward/{ENDING}"}, key=metric_order):
            series = [s.until_step(s.data.held_out.get((eval_set, name), [])) for s in having]
            found.append(_curves(name, eval_set, rewards, series, note))
    return found


def _curves(
    name: str,
    eval_set: str | None,
    rewards: Sequence[Rewards],
    series: Sequence[Series],
    note: str | None = None,
) -> Curves:
    note = why_not_comparable(name, rewards) or note
    return Curves(name, eval_set, note is None, note, [each for each in series if each.points])


def _differing(settings: Sequence[JsonObject]) -> list[Setting]:
    def is_known(key: str, side: JsonObject) -> bool:
        """A run of an earlier release lacks the keys that are newer, and did not differ in them."""
        section = key.partition(".")[0]
        return key in side or section == "rewards" or section in side or "." not in key

    keys = dict.fromkeys(key for side in settings for key in side)
    return [
        Setting(key, [side.get(key) for side in settings])
        for key in keys
        if _vary([side.get(key) for side in settings if is_known(key, side)])
    ]


def _vary(values: Sequence[object]) -> bool:
    present = [None if each in ({}, []) else each for each in values]
    return any(each != present[0] for each in present)

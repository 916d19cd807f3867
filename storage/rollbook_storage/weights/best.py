"""The trained version with the best held-out reward, and what clean-up must keep for it.

Nothing is stored: the best is found from the rewards as they are, so it follows a rescoring, a
rollback or a new curve. Two versions are compared on the tasks that got a score under both, and
each set has the same weight. A tie goes to the later step.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from rollbook_storage.db.schema import (
    TRAINED_ON,
    UNSCORED,
    evals,
    groups,
    tasks,
    trajectories,
    versions,
)
from rollbook_storage.store import Run

_IS_KEPT = sa.and_(versions.c.files.is_not(None), versions.c.step > 0)


@dataclass(frozen=True)
class Evaluated:
    """A version with its held-out rewards."""

    number: int
    step: int
    rewards: dict[int, dict[int, float]]  # each task's mean, by data set and task

    @property
    def reward(self) -> float:
        return fmean(fmean(by_task.values()) for by_task in self.rewards.values())

    def beats(self, other: "Evaluated") -> bool:
        gains = []
        for dataset_id in self.rewards.keys() & other.rewards.keys():
            own, theirs = self.rewards[dataset_id], other.rewards[dataset_id]
            if common := own.keys() & theirs.keys():
                gains.append(fmean(own[task] - theirs[task] for task in common))
        gain = fmean(gains or [0])
        return gain > 0 and not math.isclose(gain, 0, abs_tol=1e-12)


def best_version(run: Run) -> Evaluated | None:
    """Return the best of the trained versions whose weights are kept, if any was evaluated."""
    with run.read() as db:
        return _best(_evaluated(db, run, _IS_KEPT))


def better_than(run: Run, best: Evaluated) -> Evaluated | None:
    """Return a version that scored higher: step 0, or one whose weights are gone."""
    with run.read() as db:
        rival = _best([best, *_evaluated(db, run, ~_IS_KEPT)])
    return rival if rival and rival.beats(best) else None


def best_versions(db: Connection, run: Run) -> set[int]:
    """Return the best version, and those that may yet turn out to be."""
    saved = sa.select(sa.func.max(versions.c.version)).where(
        versions.c.run_id == run.id, ~versions.c.abandoned, versions.c.checkpoint.is_not(None)
    )
    # `+ 0` stops planners from going through the groups of every past evaluation.
    unfinished = sa.select(groups.c.eval_id + 0).where(
        groups.c.run_id == run.id, groups.c.status.in_(UNSCORED)
    )
    # First, so that an evaluation that finishes meanwhile is in one of the two.
    waiting = db.execute(_on_curve(run, _IS_KEPT, evals.c.id.in_(unfinished))).all()
    evaluated, checkpoint = _evaluated(db, run, _IS_KEPT), db.scalar(saved) or 0
    # A lost learner takes the versions after its last checkpoint with it.
    safe = [each for each in evaluated if each.number <= checkpoint]
    best = filter(None, (_best(evaluated), _best(safe)))
    return {row.version for row in waiting} | {each.number for each in best}


def _best(candidates: Sequence[Evaluated]) -> Evaluated | None:
    """A version cannot win by lacking a set, or by having scores for few of a set's tasks."""
    most: dict[int, int] = defaultdict(int)
    for each in candidates:
        for dataset_id, by_task in each.rewards.items():
            most[dataset_id] = max(most[dataset_id], len(by_task))

    def covered_sets(each: Evaluated) -> int:
        return sum(2 * len(by_task) > most[key] for key, by_task in each.rewards.items())

    enough = max(map(covered_sets, candidates), default=0)
    best = None
    for each in sorted(candidates, key=lambda each: each.step):
        if covered_sets(each) == enough and not (best and best.beats(each)):
            best = each
    return best


def _evaluated(db: Connection, run: Run, *conditions: ColumnElement[bool]) -> list[Evaluated]:
    """Read the newest finished evaluation of each version and set that has a score."""
    other = groups.alias()
    is_unfinished = sa.exists().where(
        other.c.eval_id == evals.c.id, other.c.status.not_in(("evaluated", "failed"))
    )
    means = (
        sa.select(groups.c.task_id, sa.func.avg(trajectories.c.reward))
        .select_from(groups.join(tasks).join(trajectories))
        .where(trajectories.c.reward.is_not(None), tasks.c.skip_reason.is_distinct_from(TRAINED_ON))
        .group_by(groups.c.task_id)
    )
    found: dict[int, Evaluated] = {}
    for row in db.execute(_on_curve(run, ~is_unfinished, *conditions)).all():
        if by_task := dict(db.execute(means.where(groups.c.eval_id == row.id)).all()):
            version = found.setdefault(row.version, Evaluated(row.version, row.step, {}))
            version.rewards[row.dataset_id] = by_task
    return list(found.values())


def _on_curve(run: Run, *conditions: ColumnElement[bool]) -> sa.Select[int, int, int, int]:
    its_version = sa.and_(versions.c.run_id == run.id, versions.c.version == evals.c.version)
    return (
        sa.select(evals.c.id, evals.c.dataset_id, evals.c.version, versions.c.step)
        .join_from(evals, versions, its_version)
        .where(evals.c.run_id == run.id, evals.c.on_curve, ~versions.c.abandoned, *conditions)
        .order_by(evals.c.id)
    )

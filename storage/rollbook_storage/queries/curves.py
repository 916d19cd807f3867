"""Held-out figures that may be set side by side.

A reward can fail on other tasks in each evaluation, and means over different tasks say nothing
of progress. So compared means are over the tasks that got a score in all of the evaluations.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from rollbook_storage.db.schema import (
    TRAINED_ON,
    datasets,
    evals,
    groups,
    runs,
    tasks,
    trajectories,
)
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.store import Run


@dataclass(frozen=True)
class Point:
    eval_id: int
    step: int
    reward: float


@dataclass(frozen=True)
class Curve:
    points: list[Point]  # by step; none if no task got a score in all the evaluations
    positions: list[int]  # of the tasks that every point averages, in their data set

    @property
    def tasks(self) -> int:
        return len(self.positions)


def on_curve(evaluations: Sequence[RowDict]) -> list[RowDict]:
    """Choose from `reports.evals` those of the curve: the newest of each step, by step."""
    newest = {each["step"]: each for each in evaluations if each["on_curve"] and each["tasks"]}
    return [newest[step] for step in sorted(newest)]


def first_and_last(evaluations: Sequence[RowDict]) -> list[RowDict]:
    """Return the first and the last, or the only one."""
    return [evaluations[0], evaluations[-1]] if len(evaluations) > 1 else list(evaluations)


def comparable_curve(run: Run, evaluations: Sequence[RowDict]) -> Curve:
    """Return the run's curve, or its two ends if failures between them halve its tasks."""
    chosen = on_curve(evaluations)
    whole = compare(run, chosen)
    if all(each["tasks"] == whole.tasks for each in chosen):
        return whole
    pair = compare(run, first_and_last(chosen))
    return whole if 2 * whole.tasks > pair.tasks else pair


def compare(run: Run, evaluations: Sequence[RowDict]) -> Curve:
    """Average evaluations of the same data, which may be another run's, over their common tasks."""
    scored = (
        sa.select(groups.c.eval_id, tasks.c.position, trajectories.c.reward)
        .select_from(groups.join(tasks).join(trajectories))
        .where(groups.c.eval_id.in_([each["eval_id"] for each in evaluations]))
        .where(trajectories.c.reward.is_not(None), tasks.c.skip_reason.is_distinct_from(TRAINED_ON))
        .cte()
    )
    common = sa.select(scored.c.position).group_by(scored.c.position)
    common = common.having(sa.func.count() == len(evaluations)).order_by(scored.c.position)
    means = sa.select(scored.c.eval_id, sa.func.avg(scored.c.reward))
    means = means.where(scored.c.position.in_(common)).group_by(scored.c.eval_id)
    with run.read() as db:
        positions, rewards = list(db.scalars(common)), dict(db.execute(means).all())
    if not rewards:
        return Curve([], positions)
    points = [
        Point(each["eval_id"], each["step"], rewards[each["eval_id"]]) for each in evaluations
    ]
    return Curve(points, positions)


def conditions(run: Run, eval_id: int) -> tuple[object, ...]:
    """Return what must be equal in evaluations that are compared: tasks, settings and rewards."""
    query = sa.select(datasets.c.digest, evals.c.settings, runs.c.identity).where(
        evals.c.id == eval_id, datasets.c.id == evals.c.dataset_id, runs.c.id == evals.c.run_id
    )
    with run.read() as db:
        digest, settings, identity = db.execute(query).one()
    return digest, settings, identity.get("reward_versions")

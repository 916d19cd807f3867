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
from rollbook_storage.queries import reports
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


def on_curve(lines: Sequence[reports.Line]) -> list[reports.Line]:
    """Choose from `reports.evals` those of the curve: the newest of each step, by step."""
    newest = {line["step"]: line for line in lines if line["on_curve"] and line["tasks"]}
    return [newest[step] for step in sorted(newest)]


def ends(lines: Sequence[reports.Line]) -> list[reports.Line]:
    return [*lines[:1], *lines[1:][-1:]]


def readable(run: Run, lines: Sequence[reports.Line]) -> Curve:
    """Return the run's curve, or its two ends if failures between them halve its tasks."""
    whole = compare(run, chosen := on_curve(lines))
    if all(line["tasks"] == whole.tasks for line in chosen):
        return whole
    pair = compare(run, ends(chosen))
    return whole if 2 * whole.tasks > pair.tasks else pair


def compare(run: Run, lines: Sequence[reports.Line]) -> Curve:
    """Average evaluations of the same data, which may be another run's, over their common tasks."""
    scored = (
        sa.select(groups.c.eval_id, tasks.c.position, trajectories.c.reward)
        .select_from(groups.join(tasks).join(trajectories))
        .where(groups.c.eval_id.in_([line["eval_id"] for line in lines]))
        .where(trajectories.c.reward.is_not(None), tasks.c.skip_reason.is_distinct_from(TRAINED_ON))
        .cte()
    )
    common = sa.select(scored.c.position).group_by(scored.c.position)
    common = common.having(sa.func.count() == len(lines)).order_by(scored.c.position)
    means = sa.select(scored.c.eval_id, sa.func.avg(scored.c.reward))
    means = means.where(scored.c.position.in_(common)).group_by(scored.c.eval_id)
    with run.read() as db:
        positions, rewards = list(db.scalars(common)), dict(db.execute(means).all())
    points = [Point(e["eval_id"], e["step"], rewards[e["eval_id"]]) for e in lines if rewards]
    return Curve(points, positions)


def conditions(run: Run, eval_id: int) -> tuple[object, ...]:
    """Return what must be equal in evaluations that are compared: tasks, settings and rewards."""
    query = sa.select(datasets.c.digest, evals.c.settings, runs.c.identity).where(
        evals.c.id == eval_id, datasets.c.id == evals.c.dataset_id, runs.c.id == evals.c.run_id
    )
    with run.read() as db:
        digest, settings, identity = db.execute(query).one()
    return digest, settings, identity.get("reward_versions")

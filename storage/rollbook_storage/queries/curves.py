"""Held-out figures that may be set side by side.

A reward can fail on other tasks in each evaluation, and means over different tasks say nothing
of progress. So compared means are over the tasks that got a score in all of the evaluations. A task
counts once, with the mean of its scored rollouts. Each held-out set has a curve of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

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


@dataclass(frozen=True)
class Metric:
    value: float
    stderr: float | None  # None for a single task
    tasks: int


Metrics = dict[str, Metric]  # by name


def by_set(evaluations: Sequence[RowDict]) -> dict[str, list[RowDict]]:
    """Choose from `reports.evals` those of each set's curve: the newest of each step, by step."""
    newest: dict[str, dict[int, RowDict]] = {}
    for each in evaluations:
        if each["on_curve"] and each["tasks"]:
            newest.setdefault(each["eval_set"], {})[each["step"]] = each
    return {name: [rows[step] for step in sorted(rows)] for name, rows in newest.items()}


def newest_evals(run: Run) -> list[RowDict]:
    """Return each set's finished evaluation of the latest step, without reading the others."""
    query = sa.select(evals.c.dataset_id, evals.c.id).filter_by(run_id=run.id, on_curve=True)
    one = sa.text("SELECT * FROM evals WHERE eval_id = :id")
    found: dict[int, RowDict] = {}
    with run.read() as db:
        newest_first = query.order_by(evals.c.version.desc(), evals.c.id.desc())
        for dataset_id, eval_id in db.execute(newest_first).all():
            if dataset_id not in found and (row := db.execute(one, {"id": eval_id}).first()):
                found[dataset_id] = row._asdict()
    return list(found.values())


def mean_reward(evaluations: Sequence[RowDict]) -> float | None:
    """Return one figure for a step's evaluations, in which each set has the same weight."""
    rewards = [each["reward"] for each in evaluations if each["reward"] is not None]
    return fmean(rewards) if rewards else None


def metrics_of(run: Run, eval_id: int) -> Metrics:
    """Return a finished evaluation's metrics: rewards, then pass@k by k, then lengths."""
    return _metrics(run, [eval_id]).get(eval_id, {})


def metrics_on_curves(run: Run) -> dict[int, Metrics]:
    """Return the same for all the evaluations on the run's curves, by id."""
    with run.read() as db:
        ids = db.scalars(sa.select(evals.c.id).filter_by(run_id=run.id, on_curve=True)).all()
    return _metrics(run, ids) if ids else {}


def _metrics(run: Run, ids: Sequence[int]) -> dict[int, Metrics]:
    """Unless it is given the ids, SQLite builds an index of all the store's scores."""
    query = sa.text(
        "SELECT eval_id, name, value, stderr, tasks FROM eval_metrics "
        "WHERE run = :run AND eval_id IN :ids"
    ).bindparams(sa.bindparam("ids", expanding=True))
    with run.read() as db:
        if db.dialect.name == "postgresql":  # compiling the view takes longer than reading it
            db.exec_driver_sql("SET LOCAL jit = off")
        rows = db.execute(query, {"run": run.name, "ids": ids}).all()
    found: dict[int, Metrics] = {}
    for eval_id, name, *figures in sorted(rows, key=lambda row: _order(row.name)):
        found.setdefault(eval_id, {})[name] = Metric(*figures)
    return found


def _order(name: str) -> tuple[int, int, str]:
    if name.startswith("pass@"):
        return 1, int(name.removeprefix("pass@")), name
    return 0 if name.startswith("reward") else 2, 0, name


def first_and_last(evaluations: Sequence[RowDict]) -> list[RowDict]:
    """Return the first and the last, or the only one."""
    return [evaluations[0], evaluations[-1]] if len(evaluations) > 1 else list(evaluations)


def comparable_curves(run: Run, evaluations: Sequence[RowDict]) -> dict[str, Curve]:
    """Return each set's curve, or its two ends if failures between them halve its tasks."""
    return {name: _comparable(run, chosen) for name, chosen in by_set(evaluations).items()}


def _comparable(run: Run, chosen: Sequence[RowDict]) -> Curve:
    whole = compare(run, chosen)
    if all(each["tasks"] == whole.tasks for each in chosen):
        return whole
    pair = compare(run, first_and_last(chosen))
    return whole if 2 * whole.tasks > pair.tasks else pair


def compare(run: Run, evaluations: Sequence[RowDict]) -> Curve:
    """Average evaluations of the same data, which may be another run's, over their common tasks."""
    scored = (
        sa.select(groups.c.eval_id, tasks.c.position)
        .add_columns(sa.func.avg(trajectories.c.reward).label("reward"))
        .select_from(groups.join(tasks).join(trajectories))
        .where(groups.c.eval_id.in_([each["eval_id"] for each in evaluations]))
        .where(trajectories.c.reward.is_not(None), tasks.c.skip_reason.is_distinct_from(TRAINED_ON))
        .group_by(groups.c.eval_id, tasks.c.position)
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

"""Evaluations: one rollout of each held-out task, all from one policy version.

An evaluation is queued as a group for each task. Samplers and rewarders handle those like any
others, and the learner never sees them.

A run's curve is the evaluations that have the tasks and settings of its latest start. Others, such
as one at another temperature, are stored beside it and never compared with it.
"""

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.types import ANSWERED, AT_A_LIMIT, ENDING, ENDING_VERSION
from rollbook_storage.db.bulk import update_rows, upsert_rows
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.db.schema import (
    TRAINED_ON,
    UNSCORED,
    evals,
    groups,
    scores,
    tasks,
    trajectories,
)
from rollbook_storage.store import Run

Settings = JsonObject  # all that decides an evaluation's rollouts, besides its tasks and weights
_SETTINGS_CHANGED = "settings_changed"


def start_curve(run: Run, dataset_id: int, settings: Settings) -> None:
    """Make the evaluations with these tasks and settings, past and future, the run's curve."""
    with run.change() as db:
        run.lock(db)
        run.update(db, eval_settings=settings)
        _drop_unfinished(db, run, settings)
        alike = _comparable_evals(db, run, dataset_id, settings)
        db.execute(evals.update().filter_by(run_id=run.id).values(on_curve=evals.c.id.in_(alike)))


def curve_of(run: Run) -> tuple[int, Settings] | None:
    """Return the data set and the settings of the run's curve, if it has one."""
    query = sa.select(evals.c.dataset_id, evals.c.settings).filter_by(run_id=run.id, on_curve=True)
    with run.read() as db:
        row = db.execute(query.limit(1)).first()
    return (row.dataset_id, row.settings) if row else None


def request_eval(run: Run, dataset_id: int, version: int) -> int:
    """Return the id of this version's evaluation on the curve, queueing it if it is new."""
    key = {"run_id": run.id, "dataset_id": dataset_id, "version": version, "on_curve": True}
    was_dropped = sa.exists().where(groups.c.eval_id == evals.c.id, groups.c.status == "dropped")
    with run.change() as db:
        run.lock(db)
        known = db.scalar(sa.select(sa.func.max(evals.c.id)).filter_by(**key).where(~was_dropped))
        return known or queue_eval(db, run, dataset_id, version)


def request_extra_eval(
    run: Run, dataset_id: int, version: int, settings: Settings, *, is_held_out: bool
) -> int:
    """Queue an evaluation that joins the curve only if it is like it, or the run has none."""
    with run.change() as db:
        run.lock(db)
        _drop_unfinished(db, run, settings)
        curve = set(db.scalars(sa.select(evals.c.id).filter_by(run_id=run.id, on_curve=True)))
        fits = not curve or not curve.isdisjoint(_comparable_evals(db, run, dataset_id, settings))
        return _queue(db, run, dataset_id, version, settings, on_curve=fits and is_held_out)


def queue_eval(db: Connection, run: Run, dataset_id: int, version: int) -> int:
    """Queue an evaluation on the curve, within the caller's transaction."""
    return _queue(db, run, dataset_id, version, run.lock(db).eval_settings, on_curve=True)


def drop_unfinished_evals(run: Run) -> None:
    """For a start without held-out tasks, whose samplers would finish them with its settings."""
    with run.change() as db:
        _drop_unfinished(db, run, None)


def cap_held_out(db: Connection, run: Run) -> None:
    """Lower the reward of each episode that hit a limit to the lowest of an answered one.

    A held-out task has one rollout, so the episodes of all the run's evaluations with the same
    tasks and settings are one group. The result does not depend on the order of scoring. The run
    must be locked.
    """
    held_out = (
        sa.select(trajectories.c.id, trajectories.c.reward, trajectories.c.ending)
        .add_columns(evals.c.dataset_id, evals.c.settings)
        .select_from(evals.join(groups).join(trajectories))
        .where(evals.c.run_id == run.id)
        .cte()
    )
    alike = held_out.c.dataset_id, held_out.c.settings
    lowest = sa.func.min(held_out.c.reward).filter(held_out.c.ending.in_(ANSWERED))
    capped = sa.select(held_out, lowest.over(partition_by=alike).label("cap")).subquery()
    too_high = sa.select(capped.c.id, capped.c.cap).where(
        capped.c.ending.in_(AT_A_LIMIT), capped.c.reward > capped.c.cap
    )
    if lowered := [(key, cap) for key, cap in db.execute(too_high)]:
        update_rows(db, [trajectories.c.reward], lowered)
        rows = [(key, ENDING, ENDING_VERSION, cap, True) for key, cap in lowered]
        names = "trajectory_id", "function", "version", "value", "counted"
        upsert_rows(db, [scores.c[name] for name in names], rows)


def _queue(
    db: Connection, run: Run, dataset_id: int, version: int, settings: Settings, *, on_curve: bool
) -> int:
    new = evals.insert().values(
        run_id=run.id, dataset_id=dataset_id, version=version, settings=settings, on_curve=on_curve
    )
    eval_id: int = db.execute(new.returning(evals.c.id)).scalar_one()
    held_out = (
        sa.select(
            tasks.c.run_id, tasks.c.id, sa.literal(eval_id), sa.literal(0), sa.literal("queued")
        )
        .where(tasks.c.dataset_id == dataset_id, tasks.c.skip_reason.is_distinct_from(TRAINED_ON))
        .order_by(tasks.c.position)
    )
    columns = ["run_id", "task_id", "eval_id", "epoch", "status"]
    db.execute(groups.insert().from_select(columns, held_out))
    return eval_id


def _comparable_evals(
    db: Connection, run: Run, dataset_id: int | None, settings: Settings | None
) -> set[int]:
    """Return the evaluations with these settings, on this data set or else on any."""
    rows = db.execute(sa.select(evals).filter_by(run_id=run.id))
    return {
        row.id for row in rows if row.settings == settings and dataset_id in (None, row.dataset_id)
    }


def _drop_unfinished(db: Connection, run: Run, settings: Settings | None) -> None:
    """An evaluation that began with other settings cannot be finished with these."""
    db.execute(
        groups.update()
        .where(groups.c.run_id == run.id, groups.c.status.in_(UNSCORED))
        .where(
            groups.c.eval_id > 0,
            groups.c.eval_id.not_in(_comparable_evals(db, run, None, settings)),
        )
        .values(status="dropped", reason=_SETTINGS_CHANGED, worker_id=None)
    )

"""Evaluations: rollouts of each task of a held-out set, all from one policy version.

An evaluation is queued as a group for each task. Samplers and rewarders handle those like any
others, and the learner never sees them.

A set's curve is its evaluations that have the tasks and settings of the run's latest start. Others,
such as one at another temperature, are stored beside it and never compared with it. A set is known
by its tasks, so its curve goes on under another name.
"""

from collections.abc import Collection, Mapping
from itertools import chain, count

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.data.settings import EVAL_SET
from rollbook_core.types import ANSWERED, AT_A_LIMIT, ENDING, ENDING_VERSION
from rollbook_storage.db.bulk import update_rows, upsert_rows
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.db.schema import (
    TRAINED_ON,
    UNSCORED,
    datasets,
    evals,
    groups,
    scores,
    tasks,
    trajectories,
)
from rollbook_storage.store import Run

Settings = JsonObject  # all that decides an evaluation's rollouts, besides its tasks and weights
Sets = Mapping[str, int]  # the data sets' ids, by name
_SETTINGS_CHANGED = "settings_changed"


def start_curve(run: Run, sets: Sets, settings: Settings) -> None:
    """Make the evaluations with these tasks and settings, past and future, the run's curves."""
    with run.change() as db:
        run.lock(db)
        run.update(db, eval_settings=settings)
        _drop_unfinished(db, run, settings)
        for name, dataset_id in sets.items():
            db.execute(datasets.update().filter_by(id=dataset_id).values(name=name))
        alike = _comparable_evals(db, run, settings, sets.values())
        db.execute(evals.update().filter_by(run_id=run.id).values(on_curve=evals.c.id.in_(alike)))


def curve_of(run: Run) -> tuple[Sets, Settings] | None:
    """Return the sets and the settings of the run's curves, if it has any."""
    with run.read() as db:
        return _curve(db, run)


def request_eval(run: Run, dataset_id: int, version: int) -> int:
    """Return the id of this version's evaluation on the curve, queueing it if it is new."""
    key = {"run_id": run.id, "dataset_id": dataset_id, "version": version, "on_curve": True}
    was_dropped = sa.exists().where(groups.c.eval_id == evals.c.id, groups.c.status == "dropped")
    with run.change() as db:
        run.lock(db)
        known = db.scalar(sa.select(sa.func.max(evals.c.id)).filter_by(**key).where(~was_dropped))
        return known or queue_eval(db, run, dataset_id, version)


def request_extra_evals(
    run: Run, sets: Sets, version: int, settings: Settings, *, trained_on: Collection[str] = ()
) -> list[int]:
    """Queue an evaluation of each set. It joins a curve that it is like, or begins the first.

    The sets named in `trained_on` are not held out, and do neither.
    """
    with run.change() as db:
        run.lock(db)
        _drop_unfinished(db, run, settings)
        own_sets, own_settings = _curve(db, run) or ({}, settings)
        ids = []
        for name, dataset_id in sets.items():
            is_own = dataset_id in own_sets.values()
            if not is_own:
                _name_apart(db, run, dataset_id, name)
            fits = settings == own_settings and (is_own or not own_sets) and name not in trained_on
            ids.append(_queue(db, run, dataset_id, version, settings, on_curve=fits))
        return ids


def queue_eval(db: Connection, run: Run, dataset_id: int, version: int) -> int:
    """Queue an evaluation on the curve, within the caller's transaction."""
    return _queue(db, run, dataset_id, version, run.lock(db).eval_settings, on_curve=True)


def drop_unfinished_evals(run: Run) -> None:
    """For a start without held-out tasks, whose samplers would finish them with its settings."""
    with run.change() as db:
        _drop_unfinished(db, run, None)


def cap_held_out(db: Connection, run: Run) -> None:
    """Lower the reward of each episode that hit a limit to the lowest of an answered one.

    A held-out task may have no answered rollout, so the episodes of all the run's evaluations with
    the same tasks and settings are one group. The result does not depend on the order of scoring.
    The run must be locked.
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


def _name_apart(db: Connection, run: Run, dataset_id: int, wanted: str) -> None:
    """Name a set that is on no curve, so that it is never taken for another that was evaluated."""
    evaluated = sa.select(datasets.c.id, datasets.c.name).join_from(evals, datasets)
    rows = db.execute(evaluated.where(evals.c.run_id == run.id).distinct())
    names = {key: name or EVAL_SET for key, name in rows}
    if wanted == EVAL_SET and dataset_id in names:
        return
    taken = {name for key, name in names.items() if key != dataset_id}
    choices = chain([wanted], (f"{wanted}-{number}" for number in count(2)))
    free = next(name for name in choices if name not in taken)
    db.execute(datasets.update().filter_by(id=dataset_id).values(name=free))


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


def _curve(db: Connection, run: Run) -> tuple[Sets, Settings] | None:
    query = sa.select(datasets.c.name, datasets.c.id, evals.c.settings).join_from(evals, datasets)
    rows = db.execute(query.where(evals.c.run_id == run.id, evals.c.on_curve).distinct()).all()
    return ({row.name or EVAL_SET: row.id for row in rows}, rows[0].settings) if rows else None


def _comparable_evals(
    db: Connection, run: Run, settings: Settings | None, dataset_ids: Collection[int] | None = None
) -> set[int]:
    """Return the evaluations with these settings, on these data sets or else on any."""
    query = sa.select(evals).filter_by(run_id=run.id)
    if dataset_ids is not None:
        query = query.where(evals.c.dataset_id.in_(list(dataset_ids)))
    return {row.id for row in db.execute(query) if row.settings == settings}


def _drop_unfinished(db: Connection, run: Run, settings: Settings | None) -> None:
    """An evaluation that began with other settings cannot be finished with these."""
    db.execute(
        groups.update()
        .where(groups.c.run_id == run.id, groups.c.status.in_(UNSCORED))
        .where(
            groups.c.eval_id > 0,
            groups.c.eval_id.not_in(_comparable_evals(db, run, settings)),
        )
        .values(status="dropped", reason=_SETTINGS_CHANGED, worker_id=None)
    )

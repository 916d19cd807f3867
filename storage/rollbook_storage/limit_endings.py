"""Keeping held-out episodes that hit a limit from raising an evaluation's mean."""

import sqlalchemy as sa

from rollbook_core.records import ANSWERED, AT_A_LIMIT
from rollbook_storage.bulk import update_rows, upsert_rows
from rollbook_storage.schema import evals, groups, scores, trajectories
from rollbook_storage.store import Run


def cap_held_out(run: Run, function: str, version: str) -> None:
    """Lower each such reward to the lowest of an answered episode, as a score of `function`.

    A held-out task has one rollout, so the episodes of all the run's evaluations of a data set are
    taken as one group. The result does not depend on the order in which they were scored.
    """
    held_out = (
        sa.select(trajectories.c.id, trajectories.c.reward, trajectories.c.ending)
        .add_columns(evals.c.dataset_id)
        .select_from(evals.join(groups).join(trajectories))
        .where(evals.c.run_id == run.id)
        .cte()
    )
    caps = (
        sa.select(held_out.c.dataset_id, sa.func.min(held_out.c.reward).label("reward"))
        .where(held_out.c.ending.in_(ANSWERED))
        .group_by(held_out.c.dataset_id)
        .subquery()
    )
    too_high = (
        sa.select(held_out.c.id, caps.c.reward)
        .join(caps, caps.c.dataset_id == held_out.c.dataset_id)
        .where(held_out.c.ending.in_(AT_A_LIMIT), held_out.c.reward > caps.c.reward)
    )
    with run.read() as db:
        if db.execute(too_high.limit(1)).first() is None:
            return
    with run.change() as db:
        run.lock(db)
        if lowered := [(key, reward) for key, reward in db.execute(too_high)]:
            update_rows(db, [trajectories.c.reward], lowered)
            rows = [(key, function, version, cap, True) for key, cap in lowered]
            names = "trajectory_id", "function", "version", "value", "counted"
            upsert_rows(db, [scores.c[name] for name in names], rows)

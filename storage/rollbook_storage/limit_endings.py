"""Keeping held-out episodes that hit a limit from raising an evaluation's mean."""

import sqlalchemy as sa

from rollbook_core.records import ANSWERED, AT_A_LIMIT, ENDING, ENDING_VERSION
from rollbook_storage.bulk import update_rows, upsert_rows
from rollbook_storage.schema import evals, groups, scores, trajectories
from rollbook_storage.store import Run


def cap_held_out(db: sa.Connection, run: Run) -> None:
    """Lower each such reward to the lowest of an answered episode. The run must be locked.

    A held-out task has one rollout, so the episodes of all the run's evaluations with the same
    tasks and settings are one group. The result does not depend on the order of scoring.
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

"""Evaluations: one rollout of each held-out task, all from one policy version."""

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_storage.schema import evals, groups, tasks
from rollbook_storage.store import Run


def request_eval(run: Run, dataset_id: int, version: int, *, again: bool = False) -> int:
    """Return the id of this version's evaluation, queueing it if it is new or wanted `again`."""
    with run.change() as db:
        run.lock(db)
        key = {"run_id": run.id, "dataset_id": dataset_id, "version": version}
        known = None if again else db.scalar(sa.select(sa.func.max(evals.c.id)).filter_by(**key))
        return known or queue_eval(db, run, dataset_id, version)


def queue_eval(db: Connection, run: Run, dataset_id: int, version: int) -> int:
    new = evals.insert().values(run_id=run.id, dataset_id=dataset_id, version=version)
    eval_id: int = db.execute(new.returning(evals.c.id)).scalar_one()
    held_out = (
        sa.select(
            tasks.c.run_id, tasks.c.id, sa.literal(eval_id), sa.literal(0), sa.literal("queued")
        )
        .where(tasks.c.dataset_id == dataset_id)
        .order_by(tasks.c.position)
    )
    columns = ["run_id", "task_id", "eval_id", "epoch", "status"]
    db.execute(groups.insert().from_select(columns, held_out))
    return eval_id

"""Setting aside the training tasks whose rollouts keep getting equal rewards.

A group with equal rewards is flat: its advantages are all zero, so it teaches nothing. A task whose
last few groups were all flat is no longer drawn. That is worked out from its groups each time, so a
task comes back if a rollback drops them or the setting changes. A branch counts on from the
streak that its parent had found.
"""

from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_storage.db.bulk import batched, insert_rows, update_rows
from rollbook_storage.db.notifications import notify
from rollbook_storage.db.schema import SET_ASIDE, UNSCORED, datasets, groups, tasks, trajectories
from rollbook_storage.queues.tasks import epochs_drawn
from rollbook_storage.store import Run

STAYED_FLAT = "stayed_flat"
_TASKS_PER_QUERY = 1000


def review_tasks_of(db: Connection, run: Run, group_ids: Collection[int], after: int) -> None:
    """Set these groups' tasks aside, or put them back, as their last `after` groups now say."""
    theirs = sa.select(tasks.c.id).select_from(groups.join(tasks).join(datasets))
    theirs = theirs.where(groups.c.id.in_(group_ids), datasets.c.split == "train")
    _review(db, run, set(db.scalars(theirs)), after)


def review_set_aside(db: Connection, run: Run, after: int | None) -> None:
    """Put tasks back if a rollback has dropped their flat groups, or the setting has changed."""
    for task_ids in batched(db.scalars(_set_aside(run)).all(), _TASKS_PER_QUERY):
        _review(db, run, set(task_ids), after)


def count_set_aside(db: Connection, run: Run) -> int:
    flat = _set_aside(run).where(tasks.c.skip_reason == STAYED_FLAT)
    return db.scalar(sa.select(sa.func.count()).select_from(flat.subquery())) or 0


def _set_aside(run: Run) -> sa.Select[int]:
    files = sa.select(datasets.c.id).filter_by(run_id=run.id, split="train")
    return sa.select(tasks.c.id).where(tasks.c.dataset_id.in_(files), tasks.c.epoch >= SET_ASIDE)


def _review(db: Connection, run: Run, task_ids: set[int], after: int | None) -> None:
    flat = _flat_among(db, task_ids, after) if after else set()
    new = tasks.update().where(tasks.c.id.in_(flat), tasks.c.skip_reason.is_(None))
    db.execute(new.values(skip_reason=STAYED_FLAT, epoch=tasks.c.epoch + SET_ASIDE))
    back = sa.select(tasks.c.id, tasks.c.epoch - SET_ASIDE).filter_by(skip_reason=STAYED_FLAT)
    if epochs := dict(db.execute(back.where(tasks.c.id.in_(task_ids - flat))).all()):
        _put_back(db, run, epochs)


def _put_back(db: Connection, run: Run, epochs: dict[int, int]) -> None:
    """They rejoin the present epoch, or the run would draw nothing else until they caught up."""
    now = epochs_drawn(db, run)
    same = {"run_id": run.id, "status": "dropped", "reason": STAYED_FLAT, "given": False}
    same |= {"fence": 0, "lost_leases": 0, "trained_count": 0}
    missed = [(task, e, *same.values()) for task, own in epochs.items() for e in range(own, now)]
    if missed:
        insert_rows(db, [groups.c[name] for name in ("task_id", "epoch", *same)], missed)
    update_rows(db, [tasks.c.epoch], [(task, max(own, now)) for task, own in epochs.items()])
    db.execute(tasks.update().where(tasks.c.id.in_(epochs)).values(skip_reason=None))
    notify(db, run.id, "sampler")


def _flat_among(db: Connection, task_ids: set[int], after: int) -> set[int]:
    """A group with fewer than two rewards says nothing either way: a failure is not a tie."""
    reward = trajectories.c.reward
    history = (
        sa.select(groups.c.task_id, sa.func.min(reward) == sa.func.max(reward))
        .join_from(groups, trajectories)
        .where(groups.c.task_id.in_(task_ids), groups.c.status.not_in(UNSCORED))
        .where(sa.func.coalesce(groups.c.reason, "").not_in(("rolled_back", "stale")))
        .group_by(groups.c.id, groups.c.task_id)
        .having(sa.func.count(reward) >= 2)
        .order_by(groups.c.id)
    )
    inherited = sa.select(tasks.c.id, tasks.c.inherited_flat).where(tasks.c.id.in_(task_ids))
    streaks = defaultdict(int, db.execute(inherited.where(tasks.c.inherited_flat > 0)).all())
    for task_id, is_flat in db.execute(history):
        streaks[task_id] = streaks[task_id] + 1 if is_flat else 0
    return {task_id for task_id, streak in streaks.items() if streak >= after}

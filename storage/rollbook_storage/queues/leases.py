"""Fenced leases on groups: one worker at a time, and a worker that was replaced cannot write.

To lease a group, a worker writes its id on the row and raises the row's fence, a counter, by one.
The lease lasts as long as the worker's heartbeat. If that stops, the next worker to ask for work
puts the group back in its queue. The first worker may only have been frozen, and may come back with
results. So every write locks the row and compares the fence with that of its lease, and a late
write finds a higher fence, or no holder, and is refused.

A task may itself be what kills workers. A group counts its lost leases: after two it is worked on
alone, so that it takes no others with it, and after five it fails.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from rollbook_storage.db.columns import DbRow, Now
from rollbook_storage.db.notifications import notify
from rollbook_storage.db.schema import LEASED, QUEUE_ORDER, groups, has_status, workers
from rollbook_storage.store import Run

MAX_LOST_LEASES = 5
WORKERS_DIED = "workers_died"  # why a group fails that has lost so many
_ISOLATE_AFTER = 2
# Whoever waits for several groups' locks takes them in the order of their ids, against deadlocks.
_LOCK_HELD = (
    sa.select(groups)
    .where(groups.c.id.in_(sa.bindparam("ids", expanding=True)))
    .where(sa.tuple_(groups.c.id, groups.c.fence).in_(sa.bindparam("pairs", expanding=True)))
    .where(groups.c.worker_id.is_not(None))
    .order_by(groups.c.id)
    .with_for_update(key_share=True)
)


@dataclass(frozen=True)
class Lease:
    group_id: int
    fence: int


class LeaseQueue:
    """The groups that meet some conditions and wait to be leased into `status`."""

    def __init__(self, run: Run, status: str, *conditions: ColumnElement[bool]) -> None:
        # Built once, as samplers run these under the run's lock.
        held, worker = groups.alias(), sa.bindparam("worker", type_=groups.c.worker_id.type)
        worst_held = sa.select(sa.func.max(held.c.lost_leases)).where(
            held.c.run_id == run.id, held.c.status == status, held.c.worker_id == worker
        )
        self._oldest = (
            sa.select(
                groups.c.id, groups.c.lost_leases, worst_held.scalar_subquery().label("worst_held")
            )
            .where(groups.c.run_id == run.id, has_status(LEASED[status]), *conditions)
            .order_by(*QUEUE_ORDER)
            .limit(sa.bindparam("limit"))
            .with_for_update(skip_locked=True, key_share=True)
        )
        self._lease = (
            groups.update()
            .where(groups.c.id.in_(sa.bindparam("ids", expanding=True)))
            .values(status=status, worker_id=worker, fence=groups.c.fence + 1)
            .returning(groups.c.id, groups.c.fence)
        )

    def take(self, db: Connection, worker_id: int, limit: int, **values: object) -> list[Lease]:
        """Lease up to `limit` of the oldest, and set `values` on them."""
        if not (found := db.execute(self._oldest, {"worker": worker_id, "limit": limit}).all()):
            return []
        ids = [row.id for row in takewhile(lambda row: row.lost_leases < _ISOLATE_AFTER, found)]
        worst_held = found[0].worst_held  # the most lost leases among the groups it has already
        if worst_held is None:  # it is idle, so it may take a group that needs isolating
            ids = ids or [found[0].id]
        elif worst_held >= _ISOLATE_AFTER or not ids:
            return []
        taken = db.execute(self._lease, {"worker": worker_id, "ids": ids, **values})
        return [Lease(*row) for row in sorted(taken)]


def lock_held(db: Connection, leases: Iterable[Lease]) -> dict[int, DbRow]:
    """Return the groups that these leases still hold, by id. They do until the transaction ends."""
    pairs = [(lease.group_id, lease.fence) for lease in leases]
    rows = db.execute(_LOCK_HELD, {"ids": [group_id for group_id, _ in pairs], "pairs": pairs})
    return {row.id: row for row in rows if row.status in LEASED}


def end_leases(db: Connection, leases: Iterable[Lease], **values: object) -> set[int]:
    """Update the groups that these leases still hold, and return their ids."""
    if held := set(lock_held(db, leases)):
        db.execute(groups.update().where(groups.c.id.in_(held)).values(worker_id=None, **values))
    return held


def release_leases(db: Connection, run: Run, which: ColumnElement[bool], *, lost: bool) -> None:
    """Give leased groups back to their queues. `lost` counts it against each group."""
    held = (
        sa.select(groups.c.id)
        .where(groups.c.run_id == run.id, groups.c.status.in_(LEASED), which)
        .order_by(groups.c.id)
        .with_for_update(skip_locked=lost, key_share=True)
    )
    if not (ids := db.scalars(held).all()):
        return
    lost_leases = groups.c.lost_leases + (1 if lost else 0)
    fails = lost_leases >= MAX_LOST_LEASES
    db.execute(
        groups.update()
        .where(groups.c.id.in_(ids))
        .values(
            status=sa.case((fails, "failed"), else_=sa.case(LEASED, value=groups.c.status)),
            reason=sa.case((fails, WORKERS_DIED)),
            lost_leases=lost_leases,
            worker_id=None,
        )
    )
    notify(db, run.id)


def release_expired(db: Connection, run: Run, *statuses: str) -> None:
    release_leases(db, run, groups.c.status.in_(statuses) & is_expired(run.id), lost=True)


def is_expired(run_id: int) -> ColumnElement[bool]:
    """Match the groups whose worker's heartbeat has stopped, by the database's clock."""
    expired = sa.select(workers.c.id).where(
        workers.c.run_id == run_id, workers.c.expires_at < Now()
    )
    return groups.c.worker_id.in_(expired)

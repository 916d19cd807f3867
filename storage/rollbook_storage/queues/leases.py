"""Fenced leases on groups: one holder at a time, and a holder that was replaced cannot write."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from rollbook_storage.db.columns import Now
from rollbook_storage.db.notifications import announce
from rollbook_storage.db.schema import LEASED, QUEUE_ORDER, groups, has_status, workers
from rollbook_storage.store import Run

# A task that keeps killing its worker must not block the run.
MOST_LOST_LEASES = 5
# A group that has lost this many is worked on alone, so that it takes no others with it.
_SUSPECT = 2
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


class Waiting:
    """The groups that meet some conditions and wait to be leased into `status`."""

    def __init__(self, run: Run, status: str, *conditions: ColumnElement[bool]) -> None:
        # Built once, as samplers run these under the run's lock.
        held, worker = groups.alias(), sa.bindparam("worker", type_=groups.c.worker_id.type)
        holds = sa.select(sa.func.max(held.c.lost_leases)).where(
            held.c.run_id == run.id, held.c.status == status, held.c.worker_id == worker
        )
        self._oldest = (
            sa.select(groups.c.id, groups.c.lost_leases, holds.scalar_subquery().label("holds"))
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

    def take(self, db: Connection, worker_id: int, limit: int, **values: Any) -> list[Lease]:
        """Lease up to `limit` of the oldest, and set `values` on them."""
        if not (found := db.execute(self._oldest, {"worker": worker_id, "limit": limit}).all()):
            return []
        ids = [row.id for row in takewhile(lambda row: row.lost_leases < _SUSPECT, found)]
        if (holds := found[0].holds) is None:
            ids = ids or [found[0].id]
        elif holds >= _SUSPECT or not ids:
            return []
        taken = db.execute(self._lease, {"worker": worker_id, "ids": ids, **values})
        return [Lease(*row) for row in sorted(taken)]


def lock_held(db: Connection, leases: Iterable[Lease]) -> dict[int, sa.Row[Any]]:
    """Return the groups that these leases still hold, by id. They do until the transaction ends."""
    pairs = [(lease.group_id, lease.fence) for lease in leases]
    rows = db.execute(_LOCK_HELD, {"ids": [group_id for group_id, _ in pairs], "pairs": pairs})
    return {row.id: row for row in rows if row.status in LEASED}


def end_leases(db: Connection, leases: Iterable[Lease], **values: Any) -> set[int]:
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
    losses = groups.c.lost_leases + int(lost)
    given_up = losses >= MOST_LOST_LEASES
    db.execute(
        groups.update()
        .where(groups.c.id.in_(ids))
        .values(
            status=sa.case((given_up, "failed"), else_=sa.case(LEASED, value=groups.c.status)),
            reason=sa.case((given_up, "workers_died")),
            lost_leases=losses,
            worker_id=None,
        )
    )
    announce(db, run.id)


def release_expired(db: Connection, run: Run, *statuses: str) -> None:
    release_leases(db, run, groups.c.status.in_(statuses) & is_expired(run.id), lost=True)


def is_expired(run_id: int) -> ColumnElement[bool]:
    silent = sa.select(workers.c.id).where(workers.c.run_id == run_id, workers.c.expires_at < Now())
    return groups.c.worker_id.in_(silent)

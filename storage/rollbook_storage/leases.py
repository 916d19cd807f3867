"""Fenced leases on groups: one holder at a time, and a holder that was replaced cannot write."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from rollbook_storage.columns import Now
from rollbook_storage.schema import LEASED, groups, workers
from rollbook_storage.store import Run

# A task that keeps killing its worker must not block the run.
MOST_LOST_LEASES = 5
# A group that has lost this many is worked on alone, so that it takes no others with it.
_SUSPECT = 2


@dataclass(frozen=True)
class Lease:
    group_id: int
    fence: int


def take_leases(
    db: Connection,
    run: Run,
    worker_id: int,
    status: str,
    *conditions: ColumnElement[bool],
    limit: int,
    **values: Any,
) -> list[Lease]:
    """Move up to `limit` of the oldest waiting groups into the leased `status`."""
    held = groups.c.run_id == run.id, groups.c.status == status, groups.c.worker_id == worker_id
    waiting = (
        sa.select(groups.c.id, groups.c.lost_leases)
        .where(groups.c.run_id == run.id, groups.c.status == LEASED[status], *conditions)
        .order_by(groups.c.id)
        .limit(limit)
        .with_for_update(skip_locked=True, key_share=True)
    )
    if not (found := db.execute(waiting).all()):
        return []
    holds = db.scalar(sa.select(sa.func.max(groups.c.lost_leases)).where(*held))
    ids = [row.id for row in takewhile(lambda row: row.lost_leases < _SUSPECT, found)]
    if holds is None:
        ids = ids or [found[0].id]
    elif holds >= _SUSPECT or not ids:
        return []
    taken = (
        groups.update()
        .where(groups.c.id.in_(ids))
        .values(status=status, worker_id=worker_id, fence=groups.c.fence + 1, **values)
        .returning(groups.c.id, groups.c.fence)
    )
    return [Lease(*row) for row in sorted(db.execute(taken))]


def end_leases(db: Connection, leases: Iterable[Lease], **values: Any) -> set[int]:
    """Update the groups that these leases still hold, and return their ids."""
    pairs = [(lease.group_id, lease.fence) for lease in leases]
    ended = (
        groups.update()
        .where(groups.c.id.in_([group_id for group_id, _ in pairs]))
        .where(sa.tuple_(groups.c.id, groups.c.fence).in_(pairs), groups.c.status.in_(LEASED))
        .values(worker_id=None, **values)
    )
    return set(db.scalars(ended.returning(groups.c.id)))


def release_leases(db: Connection, run: Run, which: ColumnElement[bool], *, lost: bool) -> None:
    """Give leased groups back to their queues. `lost` counts it against each group."""
    held = (
        sa.select(groups.c.id)
        .where(groups.c.run_id == run.id, groups.c.status.in_(LEASED), which)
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


def release_expired(db: Connection, run: Run) -> None:
    silent = sa.select(workers.c.id).where(workers.c.run_id == run.id, workers.c.expires_at < Now())
    release_leases(db, run, groups.c.worker_id.in_(silent), lost=True)

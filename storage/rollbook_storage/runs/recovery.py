"""Recovering from the loss of a worker or a blob.

A lost sampler or rewarder costs only the groups that it had leased. A lost learner takes with it
the optimizer state of every step since the newest checkpoint, so the run rolls back to that one. In
a single transaction:

1. The later versions are marked abandoned. Their rows stay, and their numbers are never used again.
2. Groups that are being sampled lose their leases, as they may be using those versions.
3. Groups that the lost steps trained on wait to be trained on again.
4. Groups that an abandoned version sampled are dropped, and their tasks are queued again.

So in the history that survives, no task is missed and none is trained on twice in an epoch.
"""

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.errors import BadBlobError
from rollbook_storage.db.schema import (
    UNSCORED,
    evals,
    groups,
    restarts,
    steps,
    uses,
    versions,
    workers,
)
from rollbook_storage.queues.groups import in_training, requeue_tasks
from rollbook_storage.queues.leases import release_leases
from rollbook_storage.store import Run
from rollbook_storage.weights.versions import Version, masters_in, newest_checkpoint, newest_version

_REASON = "rolled_back"


class WorkerRegistry:
    """What the process that starts workers tells the store when one of them ends."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def deregister(self, processes: list[tuple[str, int]], *, to_blame: bool) -> None:
        """Free the work of ended processes, by host and id, without waiting for their leases.

        If they crashed, `to_blame` counts a lost lease against each of their groups.
        """
        run = self.run
        theirs = workers.c.run_id == run.id, sa.tuple_(*workers.c["host", "pid"]).in_(processes)
        with run.change() as db:
            run.lock(db)
            ended = workers.update().where(*theirs).values(expires_at=0, waiting_for=None)
            ids = db.scalars(ended.returning(workers.c.id)).all()
            release_leases(db, run, groups.c.worker_id.in_(ids), lost=to_blame)

    def record_restart(self, role: str, reason: str) -> None:
        with self.run.write() as db:
            db.execute(restarts.insert().values(run_id=self.run.id, role=role, reason=reason))

    def furthest_step(self) -> int:
        """Abandoned steps count, so that going over the same ground again is no progress."""
        furthest = sa.select(sa.func.max(versions.c.step)).filter_by(run_id=self.run.id)
        with self.run.read() as db:
            return int(db.execute(furthest).scalar_one())

    def roll_back_before_blob(self, error: BadBlobError) -> Version | None:
        """Roll back to the newest checkpoint that does not need a bad blob, and return it.

        Return None if no step is lost by that. The error is raised again if it is about a
        picture, or if no checkpoint would be left.
        """
        with self.run.change() as db:
            self.run.lock(db)
            return _roll_back_before_blob(db, self.run, error)


def roll_back(db: Connection, run: Run) -> Version:
    """Abandon the steps after the newest checkpoint and release their work. The run is locked."""
    checkpoint = newest_checkpoint(db, run)
    later = versions.c.run_id == run.id, versions.c.version > checkpoint.number
    abandon = versions.update().where(*later, ~versions.c.abandoned).values(abandoned=True)
    if lost := db.scalars(abandon.returning(versions.c.version)).all():
        release_leases(db, run, groups.c.status == "sampling", lost=False)
        _undo_uses(db, run, list(lost))
        _drop_their_samples(db, run, list(lost))
    return checkpoint


def _roll_back_before_blob(db: Connection, run: Run, error: BadBlobError) -> Version | None:
    if (digest := run.blobs.digest_in(error)) is None:
        raise error
    kept = sa.select(versions).filter_by(run_id=run.id, abandoned=False)
    rows = db.execute(kept.where(versions.c.files.is_not(None))).all()
    damaged = [r for r in rows if digest in (*r.files.values(), *(r.checkpoint or {}).values())]
    if not damaged:  # it was cleaned up under a worker that had gone silent
        return None
    sound = {r.version for r in rows if r.checkpoint and digest not in r.checkpoint.values()}
    if not sound and any(row.checkpoint for row in rows):
        raise error
    for row in damaged:
        values: dict[str, object] = {"files": None, "checkpoint": None, "probe": None}
        if row.version in sound:
            # One bad patch spoils every later version of its chain, but not their checkpoints.
            values = {"files": masters_in(row.checkpoint)}
        db.execute(versions.update().filter_by(run_id=run.id, version=row.version), values)
    _drop_their_evals(db, run, [row.version for row in damaged if row.version not in sound])
    run.update(db, learner_id=None)  # whose next patch would continue the chain
    newest = newest_version(db, run).number
    checkpoint = roll_back(db, run)
    return checkpoint if checkpoint.number != newest else None


def _undo_uses(db: Connection, run: Run, lost: list[int]) -> None:
    """Make the groups that lost steps trained on wait for new advantages and another step."""
    used = sa.select(uses.c.group_id).join(steps).where(steps.c.run_id == run.id)
    same_version = sa.and_(versions.c.run_id == run.id, versions.c.version == steps.c.version)
    surviving = (
        sa.select(sa.func.count())
        .select_from(uses.join(steps).join(versions, same_version))
        .where(uses.c.group_id == groups.c.id, ~versions.c.abandoned, steps.c.skip_reason.is_(None))
    )
    count = surviving.scalar_subquery()
    db.execute(
        groups.update()
        .where(groups.c.id.in_(used.where(steps.c.version.in_(lost))))
        .values(
            status=sa.case((count > 0, "ready"), else_="scored"),
            reason=None,
            trained_count=count,
            trained_step=surviving.with_only_columns(sa.func.max(steps.c.step)).scalar_subquery(),
        )
    )


def _drop_their_samples(db: Connection, run: Run, lost: list[int]) -> None:
    """What a lost version sampled came from a policy that the run's history no longer has."""
    theirs = sa.and_(groups.c.run_id == run.id, groups.c.newest_version.in_(lost))
    # A stale group's task was queued again when it was dropped.
    not_requeued = groups.c.reason.is_distinct_from("stale")
    # Those still queued were drawn later, so they go back behind: the order of tasks is kept.
    queued = sa.and_(in_training(run, "queued"), groups.c.missing.is_(None))
    again = sa.or_(sa.and_(theirs, groups.c.eval_id.is_(None), not_requeued), queued)
    requeue_tasks(db, again, _REASON)
    _drop_their_evals(db, run, lost)


def _drop_their_evals(db: Connection, run: Run, lost: list[int]) -> None:
    their_evals = sa.select(evals.c.id).where(evals.c.run_id == run.id, evals.c.version.in_(lost))
    db.execute(
        groups.update()
        .where(groups.c.eval_id.in_(their_evals), groups.c.status.in_(UNSCORED))
        .values(status="dropped", reason=_REASON, worker_id=None)
    )

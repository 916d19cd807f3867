"""Going back to the newest checkpoint, when the learner's later weights were lost with it."""

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_storage.groups import sample_again
from rollbook_storage.leases import release_leases
from rollbook_storage.schema import UNSCORED, evals, groups, steps, uses, versions
from rollbook_storage.store import Run
from rollbook_storage.versions import Version, newest_checkpoint

_REASON = "rolled_back"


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


def _undo_uses(db: Connection, run: Run, lost: list[int]) -> None:
    """Make the groups that lost steps trained on wait to be judged and trained again."""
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
    sample_again(db, sa.and_(theirs, groups.c.eval_id.is_(None), not_requeued), _REASON)
    their_evals = sa.select(evals.c.id).where(evals.c.run_id == run.id, evals.c.version.in_(lost))
    db.execute(
        groups.update()
        .where(groups.c.eval_id.in_(their_evals), groups.c.status.in_(UNSCORED))
        .values(status="dropped", reason=_REASON, worker_id=None)
    )

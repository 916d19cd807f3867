"""What `rollbook prune` does: deleting the bulky parts of a run that is over.

The weights, the pictures and the tokens can each go, and the rows that people query stay. The
deletion is recorded first, so that whatever needs a missing part can say why it is gone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.errors import RunError, StoreError
from rollbook_storage.db.bulk import batched
from rollbook_storage.db.columns import Now
from rollbook_storage.db.schema import (
    RUN_FINISHED,
    groups,
    payloads,
    prunings,
    steps,
    teacher_scores,
    trajectories,
    uses,
    versions,
    workers,
)
from rollbook_storage.runs.lifecycle import Lifecycle
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run, insert
from rollbook_storage.weights.versions import newest_checkpoint, newest_version

Part = Literal["weights", "pictures", "tokens"]
PARTS: tuple[Part, ...] = get_args(Part)
_ROWS_PER_DELETE = 2000


class PrunedError(StoreError):
    """What was asked for needs a part of the run that has been deleted."""


def pruned_parts(run: Run) -> list[Part]:
    with run.read() as db:
        found = set(db.scalars(sa.select(prunings.c.part).filter_by(run_id=run.id)))
    return [part for part in PARTS if part in found]


def refuse_if_pruned(run: Run, *parts: Part, consequence: str) -> None:
    """`consequence` ends the sentence, as in "it cannot be resumed"."""
    if gone := [part for part in pruned_parts(run) if part in parts]:
        what = " and ".join(gone)
        raise PrunedError(
            f"`rollbook prune` deleted the {what} of run {run.name}, so {consequence}."
        )


def idle_seconds(run: Run) -> float | None:
    """Return the time since the run's last step or else its start, or None while it has workers."""
    live = sa.exists().where(workers.c.run_id == run.id, workers.c.expires_at > Now())
    age = sa.select(Now() - versions.c.created_at).where(versions.c.run_id == run.id)
    with run.read() as db:
        if db.scalar(sa.select(live)):
            return None
        return float(db.execute(age.order_by(versions.c.version.desc()).limit(1)).scalar_one())


@contextmanager
def as_driver(run: Run) -> Iterator[None]:
    """Hold the run as its driver does, so that it cannot be resumed meanwhile."""
    if idle_seconds(run) is None:
        raise RunError(f"Run {run.name} is in use.")
    with WorkerSession(run, "driver") as session:
        Lifecycle(session).become_driver()
        yield


def count(run: Run, part: Part) -> int:
    """Return how many files, or trajectories' tokens, `delete` would remove."""
    if part != "tokens":
        return len(_files(run, part))
    with run.read() as db:
        spent = _spent_payloads(db, run).with_only_columns(sa.func.count())
        return int(db.execute(spent).scalar_one())


def delete(run: Run, part: Part) -> None:
    """The run must be held. If this is cut short, the same call finishes it."""
    files = set() if part == "tokens" else _files(run, part)
    # First, so that no reader meets a gap that it cannot explain. The versions keep their lists of
    # files: without its checkpoints' names, a resumed run would silently go back to step 0.
    with run.write() as db:
        db.execute(insert(db, prunings).values(run_id=run.id, part=part).on_conflict_do_nothing())
    if part == "tokens":
        _delete_payloads(run)
    else:
        (run.blobs if part == "weights" else run.media).delete(files)


def _files(run: Run, part: Part) -> set[str]:
    if part == "pictures":
        return run.media.digests()
    if part not in pruned_parts(run):
        with run.read() as db:
            newest = newest_version(db, run)
        run.blobs.require(newest.files or {})  # or this is not the run's blob store
    return run.blobs.digests()


def _delete_payloads(run: Run) -> None:
    with run.read() as db:
        ids = db.scalars(_spent_payloads(db, run)).all()
    for chunk in batched(ids, _ROWS_PER_DELETE):
        with run.write() as db:
            db.execute(payloads.delete().where(payloads.c.trajectory_id.in_(chunk)))
            taught = teacher_scores.update().where(teacher_scores.c.trajectory_id.in_(chunk))
            db.execute(taught.values(token_logprobs=None, top=None))


def _spent_payloads(db: Connection, run: Run) -> sa.Select[int]:
    """Select those that a resumed run would never read."""
    undone = steps.c.run_id == run.id, steps.c.version > newest_checkpoint(db, run).number
    return (
        sa.select(payloads.c.trajectory_id)
        .select_from(payloads.join(trajectories).join(groups))
        .where(groups.c.run_id == run.id, ~groups.c.given)
        .where(groups.c.status.in_(("trained", "evaluated", "dropped", "failed")))
        .where(groups.c.reason.is_distinct_from(RUN_FINISHED))
        .where(groups.c.id.not_in(sa.select(uses.c.group_id).join(steps).where(*undone)))
    )

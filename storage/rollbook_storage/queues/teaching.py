"""The teacher's side of the store: leasing scored groups, and storing its log-probs of them.

A trajectory has one row for each version of a teacher that has scored it, of which one counts.
Whatever sends a group back to `scored`, as a rollback does, sends it past the teacher again. That
costs nothing for a trajectory whose score is still good.
"""

from collections.abc import Collection, Mapping

import numpy as np
import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.teaching import TeacherScore, TokenScores
from rollbook_core.types import Trajectory
from rollbook_storage.db.bulk import upsert_rows
from rollbook_storage.db.columns import DbRow
from rollbook_storage.db.schema import groups, teacher_scores, trajectories
from rollbook_storage.queues.groups import (
    Group,
    Record,
    any_group,
    in_training,
    load_groups,
    parts_of,
    with_field,
)
from rollbook_storage.queues.leases import Lease, LeaseQueue, end_leases, release_expired
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run


class TeachingQueue:
    def __init__(self, session: WorkerSession) -> None:
        self._session, self._run = session, session.run
        self._scored = LeaseQueue(self._run, "teaching", ~groups.c.given)

    def claim(self, limit: int) -> dict[Lease, Group]:
        """Lease up to `limit` of the oldest scored groups, with any teacher's scores they have."""
        with self._run.read() as db:
            if not any_group(db, in_training(self._run, "scored", "teaching")):
                return {}
        with self._run.write() as db:
            release_expired(db, self._run, "teaching")
            leases = self._scored.take(db, self._session.id, limit)
            found = with_teacher_scores(db, load_groups(db, (each.group_id for each in leases)))
        return dict(zip(leases, found, strict=True))

    def submit(self, finished: Mapping[Lease, Collection[Record]]) -> set[int]:
        """Store the records' new `teacher` scores, and return the groups whose lease still held."""
        with self._run.change("learner") as db:
            accepted = end_leases(db, finished, status="taught")
            records = [
                r for lease in finished if lease.group_id in accepted for r in finished[lease]
            ]
            theirs = teacher_scores.c.trajectory_id.in_([record.id for record in records])
            db.execute(teacher_scores.update().where(theirs).values(counted=False))
            upsert_rows(db, list(teacher_scores.c), list(map(_row, records)))
        return accepted


def with_teacher_scores(db: Connection, found: list[Group]) -> list[Group]:
    rows = parts_of(db, sa.select(teacher_scores).where(teacher_scores.c.counted), found)
    return with_field(found, "teacher", {row.trajectory_id: _score(row) for row in rows})


def teach_again(run: Run, versions: Collection[str]) -> None:
    """As a run starts, send the groups that wait for a step back to the teachers it has now.

    One that another version taught and a step has already trained on gives up its other uses.
    """
    is_current = sa.exists().where(
        teacher_scores.c.trajectory_id == trajectories.c.id,
        teacher_scores.c.counted,
        teacher_scores.c.version.in_(versions),
    )
    still_good = sa.exists().where(trajectories.c.group_id == groups.c.id, is_current)
    waiting = groups.update().where(in_training(run, "ready"))
    with run.change() as db:
        db.execute(groups.update().where(in_training(run, "taught")).values(status="scored"))
        if versions:
            db.execute(waiting.filter_by(trained_count=0).values(status="scored", reason=None))
            db.execute(waiting.where(~still_good).values(status="trained"))


def _row(record: Record) -> tuple[object, ...]:
    score = record.teacher
    assert score is not None
    facts = record.id, score.version, score.teacher, True, score.error
    if (tokens := score.tokens) is None:
        return *facts, None, None, None, None
    total = float(tokens.logprobs.sum(dtype=np.float64))
    kl = (_own_logprob(record.trajectory) - total) / len(tokens.logprobs)
    # The shortest decimals that give the same 32 bits.
    by_token = [float(text) for text in tokens.logprobs.astype(str)]
    top = tokens.top_ids.astype("<i4").tobytes() + tokens.top_logprobs.astype("<f4").tobytes()
    return *facts, total, kl, by_token, top


def _own_logprob(trajectory: Trajectory) -> float:
    spans = (span for row in trajectory.rows for span in row.spans)
    return sum(float(span.logprobs.sum(dtype=np.float64)) for span in spans)


def _score(row: DbRow) -> TeacherScore:
    if row.token_logprobs is None:
        return TeacherScore(row.teacher, row.version, None, row.error)
    logprobs = np.array(row.token_logprobs, np.float32)
    shape = 2, len(logprobs), len(row.top) // (8 * len(logprobs))
    ids, values = (np.frombuffer(row.top, kind).reshape(shape) for kind in ("<i4", "<f4"))
    return TeacherScore(row.teacher, row.version, TokenScores(logprobs, ids[0], values[1]))

"""The rewarder's side of the store: leasing sampled groups, and storing their rewards."""

from collections.abc import Mapping
from dataclasses import fields

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.types import NO_SCORE, Score, Verdict
from rollbook_storage.db.bulk import update_rows, upsert_rows
from rollbook_storage.db.notifications import Role
from rollbook_storage.db.schema import groups, has_status, scores, trajectories
from rollbook_storage.queues.evals import cap_held_out
from rollbook_storage.queues.groups import Group, any_group, load_groups
from rollbook_storage.queues.leases import Lease, LeaseQueue, end_leases, release_expired
from rollbook_storage.runs.workers import WorkerSession


class ScoringQueue:
    def __init__(self, session: WorkerSession, next_role: Role = "learner") -> None:
        self._session, self._run, self._next_role = session, session.run, next_role
        self._sampled = LeaseQueue(self._run, "scoring")

    def claim(self, limit: int) -> dict[Lease, Group]:
        """Lease up to `limit` of the oldest sampled groups."""
        # On SQLite most wake-ups are for other workers' rows, and a read takes no write lock.
        due = groups.c.run_id == self._run.id, has_status("sampled", "scoring")
        with self._run.read() as db:
            if not any_group(db, *due):
                return {}
        with self._run.write() as db:
            release_expired(db, self._run, "scoring")
            leases = self._sampled.take(db, self._session.id, limit)
            found = load_groups(db, (lease.group_id for lease in leases))
        return dict(zip(leases, found, strict=True))

    def submit(
        self, finished: Mapping[Lease, Mapping[int, Verdict]], *, caps: bool = False
    ) -> set[int]:
        """Store verdicts by trajectory id, and return the groups whose lease still held.

        With `caps`, held-out episodes that hit a limit are capped before anyone can read them.
        """
        next_status = sa.case((groups.c.eval_id.is_(None), "scored"), else_="evaluated")
        with self._run.change(self._next_role) as db:
            if caps:
                self._run.lock(db)
            accepted = end_leases(db, finished, status=next_status)
            held = (verdicts for lease, verdicts in finished.items() if lease.group_id in accepted)
            _write_verdicts(db, {key: value for each in held for key, value in each.items()})
            if caps:
                cap_held_out(db, self._run)
        return accepted


def _write_verdicts(db: Connection, verdicts: Mapping[int, Verdict]) -> None:
    if not verdicts:
        return
    rewards = [
        (key, v.reward, NO_SCORE if v.reward is None else None) for key, v in verdicts.items()
    ]
    update_rows(db, [trajectories.c.reward, trajectories.c.left_out], rewards)
    rows = [
        (key, *vars(score).values(), True)
        for key, verdict in verdicts.items()
        for score in verdict.scores
    ]
    # A rescoring that was cut short may have left an uncounted score of the same version.
    names = "trajectory_id", *(each.name for each in fields(Score)), "counted"
    upsert_rows(db, [scores.c[name] for name in names], rows)

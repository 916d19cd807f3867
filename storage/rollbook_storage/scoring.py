"""The rewarder's side of the store."""

from collections.abc import Mapping

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.records import NO_SCORE, Verdict
from rollbook_storage.groups import Group, load_groups
from rollbook_storage.leases import Lease, end_leases, release_expired, take_leases
from rollbook_storage.schema import groups, scores, trajectories
from rollbook_storage.store import insert
from rollbook_storage.workers import Member


class ScoringQueue:
    def __init__(self, member: Member) -> None:
        self._member, self._run = member, member.run

    def claim(self, limit: int) -> dict[Lease, Group]:
        # Most wake-ups are for other workers' rows, and a look takes no write lock from them.
        due = groups.c.run_id == self._run.id, groups.c.status.in_(("sampled", "scoring"))
        with self._run.read() as db:
            if not db.scalar(sa.select(sa.exists().where(*due))):
                return {}
        with self._run.write() as db:
            release_expired(db, self._run)
            leases = take_leases(db, self._run, self._member.id, "scoring", limit=limit)
            found = load_groups(db, (lease.group_id for lease in leases))
        return dict(zip(leases, found, strict=True))

    def submit(self, finished: Mapping[Lease, Mapping[int, Verdict]]) -> set[int]:
        """Store verdicts by trajectory id, and return the groups whose lease still held."""
        then = sa.case((groups.c.eval_id.is_(None), "scored"), else_="evaluated")
        with self._run.change() as db:
            accepted = end_leases(db, finished, status=then)
            held = (verdicts for lease, verdicts in finished.items() if lease.group_id in accepted)
            write_verdicts(db, {key: value for each in held for key, value in each.items()})
        return accepted


def write_verdicts(db: Connection, verdicts: Mapping[int, Verdict]) -> None:
    if not verdicts:
        return
    db.execute(
        trajectories.update().where(trajectories.c.id == sa.bindparam("trajectory")),
        [
            {
                "trajectory": key,
                "reward": v.reward,
                "left_out": NO_SCORE if v.reward is None else None,
            }
            for key, v in verdicts.items()
        ],
    )
    rows = [
        {"trajectory_id": key, **vars(score)}
        for key, verdict in verdicts.items()
        for score in verdict.scores
    ]
    if rows:
        # A rescoring that was cut short may have left an uncounted score of the same version.
        new = insert(db, scores)
        fresh = {"value": new.excluded.value, "error": new.excluded.error, "counted": sa.true()}
        db.execute(new.on_conflict_do_update(index_elements=scores.primary_key, set_=fresh), rows)

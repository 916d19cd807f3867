"""What a supervisor tells the store about the workers that it ends and replaces."""

import sqlalchemy as sa

from rollbook_core.errors import BadBlobError
from rollbook_storage.leases import release_leases
from rollbook_storage.recovery import give_up_blob
from rollbook_storage.schema import groups, restarts, versions, workers
from rollbook_storage.store import Run
from rollbook_storage.versions import Version


class Roster:
    def __init__(self, run: Run) -> None:
        self.run = run

    def strike_off(self, processes: list[tuple[str, int]], *, to_blame: bool) -> None:
        """Free the work of ended processes, by host and id, without waiting for their leases."""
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

    def give_up_blob(self, error: BadBlobError) -> Version | None:
        with self.run.change() as db:
            self.run.lock(db)
            return give_up_blob(db, self.run, error)

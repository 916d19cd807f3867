"""Turns on the GPUs that a synchronous run's samplers and learner share.

A worker that wants the GPUs takes a ticket, and has its turn once no worker of the other role holds
an earlier one. So samplers work together, the learner works alone, and neither can starve. A worker
gives its ticket back only after it has freed its memory.

A ticket counts for as long as its worker's process may still hold memory: until that has left or
been ended, or has been silent for so long that its driver must have ended it.
"""

import time
from dataclasses import dataclass
from typing import Self

import sqlalchemy as sa

from rollbook_storage.db.columns import Now
from rollbook_storage.db.notifications import ChangeListener, Role
from rollbook_storage.db.schema import tickets, workers
from rollbook_storage.runs.workers import WorkerSession

_LONGEST_SLEEP_SECONDS = 1.0


@dataclass(frozen=True)
class TurnTimes:
    frozen_seconds: float  # after which a silent worker is killed
    teardown_seconds: float  # in which a killed worker's memory comes free


class Turns:
    """One worker's turns. Leaving the block keeps a ticket, since the process keeps its memory."""

    def __init__(self, session: WorkerSession, role: Role, times: TurnTimes) -> None:
        self._session, self._run, self._times = session, session.run, times
        self._role = role
        self._awaited = f"the {'samplers' if role == 'learner' else 'learner'} to leave the GPU"

    def __enter__(self) -> Self:
        # Its own, as the session's may be in use on another thread.
        self._changes = ChangeListener(self._run.store.database, self._run.id)
        return self

    def __exit__(self, *_: object) -> None:
        self._changes.close()

    def take(self) -> bool:
        """Wait for a turn. Return False if the run is stopped first."""
        with self._run.change() as db:
            self._run.lock(db)  # so that tickets appear in the order of their ids
            ticket = tickets.insert().values(worker_id=self._session.id)
            mine = db.execute(ticket.returning(tickets.c.id)).scalar_one()
        while earlier := [each for each in self._tickets() if each.id < mine]:
            if orphans := [each.worker_id for each in earlier if not each.has_owner]:
                self._session.set_waiting_for("a lost worker's memory to come free")
                time.sleep(self._times.teardown_seconds)
                self._delete(orphans)
            elif all(each.role == self._role for each in earlier):
                break
            elif self._session.should_stop():
                self.give_back()
                return False
            else:
                self._session.set_waiting_for(self._awaited)
                self._changes.wait(_LONGEST_SLEEP_SECONDS)
        self._session.set_waiting_for(None)
        return True

    def give_back(self) -> None:
        self._delete([self._session.id])

    def is_wanted(self) -> bool:
        """Whether a worker of the other role is waiting for this turn to end."""
        return any(each.has_owner and each.role != self._role for each in self._tickets())

    def _tickets(self) -> list[sa.Row[tuple[int, int, str, bool]]]:
        has_owner = workers.c.expires_at > Now() - self._times.frozen_seconds
        query = sa.select(tickets, workers.c.role, has_owner.label("has_owner")).join(workers)
        return list(self._run.store.database.run_alone(query.filter_by(run_id=self._run.id)))

    def _delete(self, worker_ids: list[int]) -> None:
        with self._run.change() as db:
            db.execute(tickets.delete().where(tickets.c.worker_id.in_(worker_ids)))

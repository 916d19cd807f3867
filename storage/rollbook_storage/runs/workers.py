"""A worker's session in a run: its row, its heartbeat and its sleep.

Every process that works on a run has one. A thread keeps moving the row's expiry forward, and the
worker's leases last until that expiry, so no lease has to be renewed by itself. A session that ends
in good order hands its leases back at once.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Self

import sqlalchemy as sa

from rollbook_core.errors import StoreError
from rollbook_storage.db.columns import Now
from rollbook_storage.db.notifications import ChangeListener, Role
from rollbook_storage.db.schema import groups, workers
from rollbook_storage.queues.leases import release_leases
from rollbook_storage.store import Run

LIVE = ("running", "paused")
_HEARTBEATS_PER_LEASE = 8
_POLLS_PER_LEASE = 4
# An expiring lease writes nothing, so it wakes nobody.
_LONGEST_SLEEP_SECONDS = 1.0


class WorkerSession:
    def __init__(self, run: Run, role: Role) -> None:
        self.run = run
        self._lease_seconds = run.store.settings.lease_seconds
        self._waiting_for: str | None = None
        self._closed = threading.Event()
        self._changes = ChangeListener(run.store.database, run.id, role)
        self._next_poll = 0.0
        with run.write() as db:
            joined = workers.insert().values(
                run_id=run.id,
                role=role,
                host=socket.gethostname(),
                pid=os.getpid(),
                expires_at=Now() + self._lease_seconds,
            )
            self.id: int = db.execute(joined.returning(workers.c.id)).scalar_one()

    def __enter__(self) -> Self:
        self._heartbeat = threading.Thread(
            target=self._send_heartbeats, name="heartbeat", daemon=True
        )
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._heartbeat.join()
        self._changes.close()
        with suppress(StoreError), self.run.change() as db:  # the leases then expire instead
            release_leases(db, self.run, groups.c.worker_id == self.id, lost=False)
            self.update(db, expires_at=0, waiting_for=None)

    def should_stop(self) -> bool:
        return self.run.status() not in LIVE

    def is_paused(self) -> bool:
        return self.run.status() == "paused"

    def wait(self, waiting_for: str | None, seconds: float = _LONGEST_SLEEP_SECONDS) -> None:
        """Record what the worker is waiting for, and sleep."""
        self.set_waiting_for(waiting_for)
        self.sleep(seconds)

    def sleep(self, seconds: float = _LONGEST_SLEEP_SECONDS) -> None:
        """Return when rows that concern this role have changed, or after `seconds`."""
        if self._changes.wait(seconds):
            self._next_poll = 0.0

    def should_poll(self) -> bool:
        """Whether to read the store now: once after each wake-up, and a few times in a lease."""
        if (now := time.monotonic()) < self._next_poll:
            return False
        self._next_poll = now + self._lease_seconds / _POLLS_PER_LEASE
        return True

    def set_waiting_for(self, waiting_for: str | None) -> None:
        """Record what the worker is waiting for, for `rollbook status`. None means it is busy."""
        if waiting_for != self._waiting_for:
            self._waiting_for = waiting_for
            self.run.store.database.run_alone(self._update(waiting_for=waiting_for))

    def update(self, db: sa.Connection, **values: object) -> None:
        db.execute(self._update(**values))

    def _update(self, **values: object) -> sa.Update:
        return workers.update().where(workers.c.id == self.id).values(**values)

    def _send_heartbeats(self) -> None:
        beat = self._update(expires_at=Now() + self._lease_seconds)
        while not self._closed.wait(self._lease_seconds / _HEARTBEATS_PER_LEASE):
            with suppress(StoreError):  # the worker's own calls report it
                self.run.store.database.run_alone(beat)

"""Sleeping until another worker has written, so that nobody polls with queries.

On Postgres a writer notifies a channel: the whole run's, or that of the role that acts next. SQLite
cannot notify, so a sleeper watches the file for any commit. Either way a wake-up is only a hint,
and every worker also reads the rows at intervals.
"""

import select
import time
from typing import Literal

import sqlalchemy as sa

from rollbook_core.errors import UnreachableError
from rollbook_storage.db.columns import Now
from rollbook_storage.db.connection import Database, driver_of
from rollbook_storage.db.schema import workers

Role = Literal["driver", "sampler", "rewarder", "teacher", "learner", "exporter"]
# On SQLite, the pause between polls is a tenth of the time since the last change, within these.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.05
_RECONNECT_PAUSE_SECONDS = 0.2
# Postgres wakes the server process of every listener for a notification, whatever its channel.
# With more samplers than this, the workers after them are not notified, and poll instead.
MANY_SAMPLERS = 32
_SAMPLERS = sa.select(workers.c.id).where(
    workers.c.run_id == sa.bindparam("run"),
    workers.c.role == "sampler",
    workers.c.expires_at > Now(),
)
_NOTIFY_UNLESS_MANY_SAMPLERS = sa.select(
    sa.func.pg_notify(sa.bindparam("channel", type_=sa.Text), "")
).where(~_SAMPLERS.offset(MANY_SAMPLERS).exists())


class ChangeListener:
    """Listens for writes to one run, on a connection of its own."""

    def __init__(self, database: Database, run_id: int, role: Role | None = None) -> None:
        """It hears what is announced to the whole run, and what is announced to `role`."""
        self._database = database
        self._channels = {_channel(run_id, None), _channel(run_id, role)}
        self._connection: sa.PoolProxiedConnection | None = None
        try:
            self._connect()
        except UnreachableError:
            self.close()

    def wait(self, seconds: float) -> bool:
        """Return True once something was written since the last call, or False after `seconds`."""
        try:
            if self._connection is not None and self._disconnects == self._database.disconnects:
                return self._listen(seconds)
            self.close()  # a demoted primary keeps the connection, and never notifies again
            self._connect()  # and return, as anything may have been written meanwhile
        except UnreachableError:
            self.close()
            time.sleep(min(seconds, _RECONNECT_PAUSE_SECONDS))
        return True

    def close(self) -> None:
        if self._connection is not None:
            self._driver.close()
            self._connection.invalidate()
            self._connection = None

    def _connect(self) -> None:
        self._connection = self._database.connect_directly()
        self._driver = driver_of(self._connection)
        self._disconnects = self._database.disconnects
        with self._database.explaining_errors():
            if self._database.is_embedded:
                self._seen, self._changed_at = self._data_version(), time.monotonic()
            else:
                for channel in self._channels:
                    self._driver.execute(f"LISTEN {channel}")

    def _listen(self, seconds: float) -> bool:
        with self._database.explaining_errors():
            if self._database.is_embedded:
                return self._watch_file(time.monotonic() + seconds)
            if list(self._driver.notifies(timeout=0)):
                return True
            socket = select.poll()  # the driver's own wait wakes ten times a second
            socket.register(self._driver.fileno(), select.POLLIN)
            return bool(socket.poll(1000 * seconds) and list(self._driver.notifies(timeout=0)))

    def _watch_file(self, deadline: float) -> bool:
        while (version := self._data_version()) == self._seen and time.monotonic() < deadline:
            pause = (time.monotonic() - self._changed_at) / 10
            time.sleep(min(max(pause, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))
        if version == self._seen:
            return False
        self._seen, self._changed_at = version, time.monotonic()
        return True

    def _data_version(self) -> int:
        return int(self._driver.execute("PRAGMA data_version").fetchone()[0])


def notify(connection: sa.Connection, run_id: int, role: Role | None = None) -> None:
    """Wake one role's waiters, or all, when this transaction commits. On SQLite every commit does.

    What happens to every group must name a role, or each sampler would wake for every other's work.
    """
    if connection.dialect.name != "postgresql":
        return
    if role in ("rewarder", "teacher", "learner"):
        connection.execute(
            _NOTIFY_UNLESS_MANY_SAMPLERS, {"run": run_id, "channel": _channel(run_id, role)}
        )
    else:
        connection.exec_driver_sql(f"NOTIFY {_channel(run_id, role)}")


def _channel(run_id: int, role: Role | None) -> str:
    return f"rollbook_{run_id:d}_{role}" if role else f"rollbook_{run_id:d}"

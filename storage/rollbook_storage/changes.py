"""Sleeping until another worker has written, so that nobody polls with queries."""

import time
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from rollbook_core.errors import UnreachableError
from rollbook_storage.database import Database

_SQLITE_PAUSE_SECONDS = 0.01
_RECONNECT_PAUSE_SECONDS = 0.2


class Changes:
    """A wake-up is a hint: the waiter must look at the rows, and may find nothing new."""

    def __init__(self, database: Database, run_id: int) -> None:
        self._database, self._run_id = database, run_id
        self._connection: Any = None
        with suppress(UnreachableError):
            self._connect()

    def wait(self, seconds: float) -> None:
        """Return once something was written since the last call, or after `seconds`."""
        try:
            if self._connection is None:
                self._connect()  # and return, as anything may have been written meanwhile
            else:
                self._listen(seconds)
        except UnreachableError:
            self.close()
            time.sleep(min(seconds, _RECONNECT_PAUSE_SECONDS))

    def close(self) -> None:
        if self._connection is not None:
            self._driver.close()
            self._connection.invalidate()
            self._connection = None

    def _connect(self) -> None:
        self._connection = self._database.connect_directly()
        self._driver = self._connection.dbapi_connection
        with self._database.explaining_errors():
            if self._database.is_embedded:
                self._seen = self._data_version()
            else:
                self._driver.execute(f"LISTEN {_channel(self._run_id)}")

    def _listen(self, seconds: float) -> None:
        with self._database.explaining_errors():
            if self._database.is_embedded:
                self._watch_file(time.monotonic() + seconds)
            else:
                list(self._driver.notifies(timeout=seconds, stop_after=1))
                list(self._driver.notifies(timeout=0))

    def _watch_file(self, deadline: float) -> None:
        while (version := self._data_version()) == self._seen and time.monotonic() < deadline:
            time.sleep(_SQLITE_PAUSE_SECONDS)
        self._seen = version

    def _data_version(self) -> int:
        return int(self._driver.execute("PRAGMA data_version").fetchone()[0])


def announce(connection: sa.Connection, run_id: int) -> None:
    """Wake the run's waiters when this transaction commits. On SQLite every commit does."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"NOTIFY {_channel(run_id)}")


def _channel(run_id: int) -> str:
    return f"rollbook_{run_id:d}"

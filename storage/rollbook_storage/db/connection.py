"""Connections and transactions, on SQLite or Postgres.

Every driver error leaves this module as a StoreError without the password, or as an
UnreachableError if it is transient. Only the start of a transaction is retried, since nothing has
happened yet. An error after that reaches the caller, as a commit that was cut off may have landed.
"""

import math
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.errors import ConfigError, NoRunError, StoreError, UnreachableError, first_line
from rollbook_storage.db import migrations, postgres
from rollbook_storage.db.columns import DbRow
from rollbook_storage.retry import retry
from rollbook_storage.settings import redact

Rows = Sequence[DbRow]
EMBEDDED_FILE = "rollbook.db"
_BUSY_SECONDS = 60
# A worker that freezes, or whose node is lost, must not keep the run's lock.
_TIME_OUT_IF_FROZEN = "SET LOCAL idle_in_transaction_session_timeout = '30s'"
# A demoted primary refuses this, while the transaction can still be begun elsewhere.
_FAIL_IF_READ_ONLY = f"SELECT FROM {migrations.VERSION_TABLE} WHERE false FOR SHARE"


class Database:
    def __init__(self, url: str, *, create: bool, retry_seconds: float = 0) -> None:
        """Open a database and bring its schema up to date.

        `create` allows an empty one. An unreachable server is tried again for `retry_seconds`.
        """
        self.url, self.retry_seconds = _parse(url), retry_seconds
        self.is_embedded = self.url.get_backend_name() == "sqlite"
        self.name = str(self.url.database) if self.is_embedded else redact(url)
        self._server: postgres.Server | None = None
        self._has_tables = False
        if self.is_embedded:
            self._engine = self._open_sqlite(create)
        else:
            self._server = postgres.Server(self.url, lambda: bool(self.retry_seconds))
            self._engine = self._server.engine
        try:
            self._migrate(create)
        except BaseException:
            self.close()
            raise
        self._has_tables = True

    @property
    def disconnects(self) -> int:
        """How often the server was lost. Direct connections from before must be reopened."""
        return self._server.disconnects if self._server else 0

    def end_at_failover(self) -> None:
        """From now on, raise LeaseLostError rather than use a standby that was promoted.

        It is for a worker, whose leases and versions may be among the writes that a standby missed.
        """
        if self._server:
            self._server.ends_at_failover = True
            self._engine.dispose()  # the next connection notes which server it has reached

    def read(self) -> AbstractContextManager[Connection]:
        """A transaction that sees one snapshot."""
        return self._transaction(writes=False)

    def write(self) -> AbstractContextManager[Connection]:
        """A transaction that may write. On SQLite it excludes other writers from its start."""
        return self._transaction(writes=True)

    def run_alone(self, statement: sa.Executable, **values: object) -> Rows:
        """Run a statement that is safe to repeat, in one round trip: a transaction takes three."""

        def attempt() -> Rows:
            with self.explaining_errors():
                connection, rows = self._start(statement, values)
                connection.close()
            return rows

        return retry(attempt, self.retry_seconds)

    def connect_directly(self) -> sa.PoolProxiedConnection:
        """Return a driver connection outside the pool and outside any transaction."""
        with self.explaining_errors():
            self._start(sa.select(1))[0].close()  # in case the pool's connections have gone dead
            connection = self._engine.raw_connection()
        connection.detach()
        return connection

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        driver = self._engine.dialect.loaded_dbapi
        try:
            yield
        except sa.exc.TimeoutError:
            raise UnreachableError(
                f"Every connection to the database {self.name} is busy."
            ) from None
        except (sa.exc.DBAPIError, driver.Error) as error:
            cause = first_line(getattr(error, "orig", error))
            if self.url.password:
                cause = cause.replace(f":{self.url.password}@", ":***@")
            kind = UnreachableError if _is_transient(getattr(error, "orig", error)) else StoreError
            raise kind(f"Cannot use the database {self.name}: {cause}") from None

    @contextmanager
    def _transaction(self, *, writes: bool) -> Iterator[Connection]:
        with self.explaining_errors(), retry(lambda: self._begin(writes), self.retry_seconds) as db:
            yield db
            db.commit()

    def _begin(self, writes: bool) -> Connection:
        if self.is_embedded:
            command = "BEGIN IMMEDIATE" if writes else "BEGIN"
        elif writes:
            command = f"BEGIN; {_TIME_OUT_IF_FROZEN}" if self.retry_seconds else "BEGIN"
            if self._has_tables:
                command += f"; {_FAIL_IF_READ_ONLY}"
        else:
            command = "BEGIN ISOLATION LEVEL REPEATABLE READ"
        with self.explaining_errors():
            return self._start(_statement(command))[0]

    def _start(
        self,
        first: sa.Executable,
        values: Mapping[str, object] | None = None,
        *,
        again: bool = True,
    ) -> tuple[Connection, Rows]:
        """The first statement doubles as a ping: a connection that has gone dead is replaced."""
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(self._engine.connect())
            try:
                result = connection.execute(first, values)
                rows = result.all() if result.returns_rows else []
            except sa.exc.DBAPIError as error:
                if not (again and error.connection_invalidated):
                    raise
            else:
                on_failure.pop_all()
                return connection, rows
        return self._start(first, values, again=False)

    def _migrate(self, create: bool) -> None:
        with self.read() as connection:
            revision = migrations.revision_of(connection)
        if revision is None and not create:
            raise NoRunError(f"The database {self.name} holds no Rollbook run.")
        if revision is not None and revision not in migrations.REVISIONS:
            raise StoreError(
                f"The database {self.name} was written by a newer Rollbook (format {revision}). "
                "Upgrade Rollbook to open it; nothing was changed."
            )
        if revision != migrations.REVISIONS[-1]:
            with self.write() as connection:
                migrations.upgrade(connection)

    def _open_sqlite(self, create: bool) -> sa.Engine:
        path = Path(self.name)
        if not path.is_file() and not create:
            raise NoRunError(f"There is no run database at {path}.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(f"Cannot make the folder {path.parent}: {error.strerror}") from error

        def connect() -> sqlite3.Connection:
            # No implicit transactions: `_transaction` begins each, so that DDL is atomic too.
            connection = sqlite3.connect(
                path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
                connection.execute(f"PRAGMA {pragma}")
            _ensure_math(connection)
            return connection

        return sa.create_engine(
            "sqlite://", creator=connect, poolclass=sa.QueuePool, hide_parameters=True
        )


_statement = cache(sa.text)


def _ensure_math(connection: sqlite3.Connection) -> None:
    """SQLite can be built without the functions that the view `eval_metrics` calls."""
    try:
        connection.execute("SELECT sqrt(1), power(1, 1)")
    except sqlite3.OperationalError:
        connection.create_function("sqrt", 1, lambda x: None if x is None else math.sqrt(x))
        connection.create_function("power", 2, math.pow)


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
    return postgres.is_transient(error)


def driver_of(connection: sa.PoolProxiedConnection) -> Any:
    """Return sqlite3's or psycopg's own connection. The two have no type in common."""
    return connection.dbapi_connection


def embedded_url(run_dir: Path) -> str:
    url = sa.URL.create("sqlite", database=str(run_dir.expanduser().absolute() / EMBEDDED_FILE))
    return url.render_as_string()


def _parse(url: str) -> sa.URL:
    try:
        parsed = postgres.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        parsed = None
    if parsed is not None and parsed.get_backend_name() in ("postgres", "postgresql"):
        if "@" in (parsed.host or ""):
            raise ConfigError("store.database_url: write an @ in the password as %40.")
        return parsed.set(drivername="postgresql")
    if parsed and parsed.drivername == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return parsed
    raise ConfigError(
        "store.database_url must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with a comma "
        "between several HOST:PORT, or sqlite:///FILE."
    )

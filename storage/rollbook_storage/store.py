"""A database and a blob store, and the handle through which one run's rows are reached."""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Self

import sqlalchemy as sa
from sqlalchemy import Connection
from sqlalchemy.dialects import postgresql, sqlite

from rollbook_core.errors import NoRunError, did_you_mean
from rollbook_storage.blobs import Backend, Blobs, open_backend
from rollbook_storage.db.columns import DbRow
from rollbook_storage.db.connection import Database, embedded_url
from rollbook_storage.db.notifications import Role, notify
from rollbook_storage.db.schema import runs, versions
from rollbook_storage.settings import StoreSettings

_ROW = sa.select(runs).where(runs.c.id == sa.bindparam("run"))
_LOCKED_ROW = _ROW.with_for_update(key_share=True)
_STATUS = _ROW.with_only_columns(runs.c.status)
# With a run's id, these are the keys of Postgres's advisory locks.
_ADMISSION_LOCK, _FILES_LOCK = 0x726201, 0x726202
_LOCKED_FOR_ADMISSION = sa.text(
    f"SELECT 1 FROM rb_runs, pg_advisory_xact_lock({_ADMISSION_LOCK}, CAST(:run AS integer)) "
    "WHERE id = :run FOR NO KEY UPDATE OF rb_runs"
)


class Store:
    """A database and a blob store. Any number of runs can share one."""

    def __init__(
        self, settings: StoreSettings, run_dir: Path, *, create: bool = False, retries: bool = False
    ) -> None:
        """With `retries`, calls are retried while a server is away. Without, they fail at once."""
        self.settings, self.run_dir = settings, run_dir
        url = settings.database_url or embedded_url(run_dir)
        retry_seconds = settings.patience_seconds if retries else 0
        self.database = Database(url, create=create, retry_seconds=retry_seconds)

    def start_retrying(self) -> None:
        self.database.retry_seconds = self.settings.patience_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    @cached_property
    def backend(self) -> Backend:
        return open_backend(self.settings.blob_url or str(self.run_dir / "blobs"))

    def run_names(self) -> list[str]:
        with self.database.read() as db:
            return list(db.scalars(sa.select(runs.c.name).order_by(runs.c.id)))

    def run(self, name: str) -> "Run":
        with self.database.read() as db:
            row = db.execute(sa.select(runs).where(runs.c.name == name)).first()
        if row is None:
            hint = did_you_mean(name, self.run_names())
            raise NoRunError(f"There is no run named {name!r} in {self.database.name}.{hint}")
        return Run(self, row.id, name, row.blob_prefix)

    def ensure_run(self, name: str) -> "Run":
        """Return the run of this name, making it, with version 0, if there is none."""
        with self.database.write() as db:
            new = insert(db, runs).on_conflict_do_nothing().returning(runs.c.id)
            values = {"name": name, "blob_prefix": uuid.uuid4().hex, "status": "created"}
            if run_id := db.scalar(new.values(**values, config={}, identity={})):
                db.execute(versions.insert().values(run_id=run_id, version=0, step=0))
        return self.run(name)


class Run:
    """One run's transactions, locks and blobs. It holds no state that the store does not."""

    def __init__(self, store: Store, run_id: int, name: str, blob_prefix: str) -> None:
        self.store, self.id, self.name, self._blob_prefix = store, run_id, name, blob_prefix

    @cached_property
    def blobs(self) -> Blobs:
        return Blobs(self.store.backend, f"{self._blob_prefix}/weights", self._retry_seconds)

    @cached_property
    def media(self) -> Blobs:
        """Pictures, which are part of the record: only `rollbook prune` deletes them."""
        return Blobs(self.store.backend, f"{self._blob_prefix}/media", self._retry_seconds)

    @property
    def scratch(self) -> Path:
        return self.store.run_dir / "scratch" / self._blob_prefix

    def read(self) -> AbstractContextManager[Connection]:
        return self.store.database.read()

    def write(self) -> AbstractContextManager[Connection]:
        """A transaction that writes, and wakes no worker."""
        return self.store.database.write()

    @contextmanager
    def change(self, role: Role | None = None) -> Iterator[Connection]:
        """A transaction that writes, and wakes the run's workers: all, or those of one role."""
        with self.write() as db:
            yield db
            notify(db, self.id, role)

    def lock(self, db: Connection) -> DbRow:
        """Return the run's row, and keep out other transactions that lock it until ours ends."""
        return db.execute(_LOCKED_ROW, {"run": self.id}).one()

    def lock_for_admission(self, db: Connection) -> None:
        """Lock the run for a sampler.

        Samplers queue on a lock of their own first, so the learner waits for one of them at most.
        """
        statement = _LOCKED_FOR_ADMISSION if db.dialect.name == "postgresql" else _STATUS
        db.execute(statement, {"run": self.id})

    def lock_files(self, db: Connection, *, shared: bool) -> None:
        """Workers that pin a version share this lock, and the clean-up takes it alone."""
        if db.dialect.name == "postgresql":
            function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
            db.exec_driver_sql(f"SELECT {function}({_FILES_LOCK}, {self.id:d})")

    def row(self, within: Connection | None = None) -> DbRow:
        with nullcontext(within) if within else self.read() as db:
            return db.execute(_ROW, {"run": self.id}).one()

    def status(self) -> str:
        return str(self.store.database.run_alone(_STATUS, run=self.id)[0].status)

    def update(self, db: Connection, **values: object) -> None:
        db.execute(runs.update().where(runs.c.id == self.id).values(**values))

    def _retry_seconds(self) -> float:
        return self.store.database.retry_seconds


def insert(db: Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """Return an INSERT that has the `on_conflict_` methods."""
    return (sqlite if db.dialect.name == "sqlite" else postgresql).insert(table)

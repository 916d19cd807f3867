"""Stores for tests that need only empty tables, as making and migrating a database is slow."""

import secrets
import shutil
from contextlib import ExitStack

import psycopg
import pytest

from rollbook_storage.db import schema
from rollbook_storage.db.connection import EMBEDDED_FILE
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.records import SimulatedRun

_TABLES = [table.name for table in reversed(schema.metadata.sorted_tables)]
_RESTART_IDS = "SELECT setval(oid, 1, false) FROM pg_class WHERE relkind = 'S'"


@pytest.fixture(scope="session")
def migrated_file(tmp_path_factory):
    with Store(StoreSettings(), tmp_path_factory.mktemp("migrated"), create=True) as store:
        return store.run_dir / EMBEDDED_FILE


@pytest.fixture(scope="session")
def emptied_server_store(new_server_store, tmp_path_factory):
    """A function that empties one migrated database, and returns it with a new blob prefix."""
    settings = new_server_store()
    with Store(settings, tmp_path_factory.mktemp("migrated"), create=True) as store:
        store.backend.prepare()
        with store.database.write() as db:  # the server never crashes under these tests
            name = store.database.url.database
            db.exec_driver_sql(f"ALTER DATABASE {name} SET synchronous_commit = off")

    def empty():
        with psycopg.connect(settings.database_url, autocommit=True) as db:
            db.execute("; ".join([*(f"DELETE FROM {name}" for name in _TABLES), _RESTART_IDS]))
            db.execute(f"VACUUM {', '.join(_TABLES)}")  # so rows lie as in new tables
        blob_url = f"{settings.blob_url}/{secrets.token_hex(6)}"
        return StoreSettings(database_url=settings.database_url, blob_url=blob_url)

    return empty


@pytest.fixture(params=["embedded", "servers"])
def store(request, tmp_path):
    (run_dir := tmp_path / "run").mkdir()
    if request.param == "embedded":
        settings = StoreSettings()
        shutil.copy(request.getfixturevalue("migrated_file"), run_dir)
    else:
        settings = request.getfixturevalue("emptied_server_store")()
    with Store(settings, run_dir) as opened:
        yield opened


@pytest.fixture
def fresh_store(store_settings, tmp_path):
    """For a test that changes more than rows, or depends on the planner's statistics."""
    with Store(store_settings, tmp_path / "run", create=True) as opened:
        opened.backend.prepare()
        yield opened


@pytest.fixture
def play(store):
    with ExitStack() as stack:

        def start(groups_per_step=2, max_staleness=1, max_steps=100, *replay, **options):
            budget = StalenessBudget(groups_per_step, max_staleness, max_steps, *replay)
            return SimulatedRun(stack, store, budget, **options)

        yield start

"""The schema, its views, and stores of other releases."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from rollbook_core.errors import (
    StoreError,
)
from rollbook_storage.db import migrations, schema
from rollbook_storage.queries.user_sql import read_only_query
from rollbook_storage.store import Store
from tests.support.records import query

PUBLIC = {
    "runs": "run status",
    "tasks": "run task_id split status reason",
    "trajectories": "run trajectory_id task_id group_id split status reason policy_version "
    "prompt_tokens completion_tokens completion reward advantage trained_count trained_step",
    "scores": "run trajectory_id function version value error",
    "steps": "run step reward loss trained_tokens max_staleness logprob_gap seconds",
    "evals": "run step reward tasks",
}


def test_the_migrations_build_the_schema_that_the_code_uses(store):
    with store.database.read() as db:
        context = MigrationContext.configure(db, opts={"version_table": migrations.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []


def test_the_list_of_revisions_is_alembics():
    scripts = ScriptDirectory(str(Path(migrations.__file__).parent))
    assert tuple(reversed([s.revision for s in scripts.walk_revisions()])) == migrations.REVISIONS


def test_the_views_have_their_promised_and_documented_columns(store):
    manual = (Path(__file__).parents[3] / "docs/reference/sql.md").read_text()
    with store.database.read() as db:
        views = sa.inspect(db).get_view_names()
    assert set(PUBLIC) <= set(views)
    for view in views:
        with read_only_query(store.database, f"SELECT * FROM {view}") as (columns, _):
            assert set(PUBLIC.get(view, "").split()) <= set(columns)
        section = manual.split(f"### `{view}`")[1].split("\n##")[0]
        assert [name for name in columns if f"`{name}`" not in section and name != "run"] == []


def test_several_processes_may_create_the_store_at_once(store_settings, tmp_path):
    script = (
        "import pickle, sys; from rollbook_storage.store import Store;"
        "arguments = pickle.load(sys.stdin.buffer);"
        "print(Store(*arguments, create=True).ensure_run('shared').id)"
    )
    launch = partial(subprocess.check_output, input=pickle.dumps((store_settings, tmp_path)))
    with ThreadPoolExecutor(3) as pool:
        ids = list(pool.map(launch, [[sys.executable, "-c", script]] * 3))
    assert len({int(each) for each in ids}) == 1


def test_a_store_from_a_newer_release_is_refused_untouched(fresh_store):
    store = fresh_store
    with store.database.write() as db:
        db.execute(sa.text("UPDATE rb_schema SET version_num = '9999'"))
    with pytest.raises(StoreError, match="newer Rollbook"):
        Store(store.settings, store.run_dir, create=True)
    assert query(store, "SELECT version_num FROM rb_schema") == [("9999",)]


def test_an_upgrade_keeps_the_views_that_users_built_on_ours(new_server_store, tmp_path):
    settings = new_server_store()
    engine = sa.create_engine(
        sa.make_url(settings.database_url).set(drivername="postgresql+psycopg")
    )
    with engine.begin() as db:
        migrations.upgrade(db, "0001")
        db.exec_driver_sql(
            "CREATE VIEW mine AS SELECT run FROM runs JOIN policy_versions USING (run)"
        )
    engine.dispose()
    with Store(settings, tmp_path) as store:
        store.ensure_run("a")
        assert query(store, "SELECT * FROM mine") == [("a",)]

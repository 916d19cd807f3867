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

from rollbook_core.errors import ConfigError, StoreError
from rollbook_storage.db import migrations, schema
from rollbook_storage.queries.user_sql import read_only_query
from rollbook_storage.settings import StoreSettings, redact
from rollbook_storage.store import Store
from tests.support.records import query
from tests.support.servers import free_port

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
    manual = (Path(__file__).parents[2] / "docs/reference/sql.md").read_text()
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


def test_a_store_from_a_newer_release_is_refused_untouched(store):
    with store.database.write() as db:
        db.execute(sa.text("UPDATE rb_schema SET version_num = '9999'"))
    with pytest.raises(StoreError, match="newer Rollbook"):
        Store(store.settings, store.run_dir, create=True)
    assert query(store, "SELECT version_num FROM rb_schema") == [("9999",)]


def test_reading_makes_no_store(store_settings, tmp_path):
    with pytest.raises(StoreError, match=r"no run database|holds no Rollbook run"):
        Store(store_settings, tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


def test_an_unreachable_database_is_named_without_its_password(tmp_path):
    url = f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db"
    with pytest.raises(StoreError, match=r"me:\*\*\*@127.0.0.1.*refused") as caught:
        Store(StoreSettings(database_url=url), tmp_path, create=True)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    ["mysql://me:hunter2@localhost/db", "me:hunter2", "postgresql://me:a@hunter2@localhost/db"],
)
def test_a_malformed_url_is_refused_without_its_password(url, tmp_path):
    with pytest.raises(ConfigError, match=r"store\.database_url") as caught:
        Store(StoreSettings(database_url=url), tmp_path)
    assert "hunter2" not in str(caught.value)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (tmp_path / "rollbook.db").write_text("my notes " * 100)
    with pytest.raises(StoreError, match="not a database"):
        Store(StoreSettings(), tmp_path, create=True)
    assert (tmp_path / "rollbook.db").read_text() == "my notes " * 100


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hun/ter@2@host/db",
        "postgresql://host/db?password=hunter&sslmode=require",
        "minio://key:hun+ter@host:9000/bucket?secure=false",
    ],
)
def test_redaction_hides_the_secret_and_keeps_the_host(url):
    assert "hun" not in redact(url)
    assert "ter" not in redact(url)
    assert "host" in redact(url)


def test_a_query_cannot_write(store, tmp_path):
    store.ensure_run("kept")
    for statement in (
        "DELETE FROM rb_versions",
        "DROP VIEW runs",
        "SELECT 1; DELETE FROM rb_versions",
        "COMMIT; DELETE FROM rb_versions",
        "WITH gone AS (DELETE FROM rb_versions RETURNING *) SELECT * FROM gone",
        "PRAGMA query_only = OFF",
        f"VACUUM INTO '{tmp_path}/copy.db'",
        f"ATTACH '{tmp_path}/copy.db' AS other",
    ):
        with pytest.raises(ConfigError, match="read-only"):
            query(store, statement)
    assert query(store, "SELECT run, step FROM runs WHERE run LIKE 'k%' AND ':x' <> '';") == [
        ("kept", 0)
    ]
    assert not (tmp_path / "copy.db").exists()


def test_a_waiting_worker_is_woken_by_a_write(play):
    played = play()
    member = played.member("rewarder")
    member.sleep(0)
    with ThreadPoolExecutor() as pool:
        asleep = pool.submit(member.sleep, 500)
        played.submit(played.claim())
        assert asleep.result(timeout=60) is None

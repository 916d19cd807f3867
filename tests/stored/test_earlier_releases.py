"""Runs that earlier releases stored open whole. scripts/make_stored_run.py makes the archives."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from rollbook.cli import main
from rollbook.preflight.identity import clashes
from rollbook_storage.db import migrations
from rollbook_storage.runs.lifecycle import PreviousState
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from rollbook_storage.weights import versions
from tests.support import local_workers
from tests.support.records import query
from tests.support.weights import read_tensors

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_views_as_recorded(store):
    for name, recorded in json.loads(Path("views.json").read_text()).items():
        with store.database.read() as db:
            rows = db.execute(sa.text(f"SELECT * FROM {name}")).mappings().all()
        assert len(rows) == len(recorded), name
        for old in recorded:
            assert any({key: row[key] for key in old} == pytest.approx(old) for row in rows), old
    own = query(store, "SELECT eval_id, reward FROM evals")
    rewards = query(store, "SELECT eval_id, value FROM eval_metrics WHERE name = 'reward'")
    assert dict(rewards) == pytest.approx(dict(own))
    assert len(query(store, "SELECT * FROM eval_metrics WHERE name = 'pass@1'")) == len(own) > 0


def test_the_present_format_has_an_archive():
    assert ARCHIVES[-1].name.startswith(migrations.REVISIONS[-1])


def test_it_shows_the_same_rows_and_trains_on_from_its_checkpoint(unpacked, monkeypatch):
    with Store(StoreSettings(), unpacked / "run") as store:
        assert_views_as_recorded(store)
    assert main(["verify", "--dir", "run"]) == 0
    local_workers.install(monkeypatch)
    assert main(["train", "kept.yaml", "learner.max_steps=3"]) == 0
    assert main(["verify", "--dir", "run"]) == 0
    assert main(["export", "--dir", "run", "--step", "2", "out"]) == 0
    assert main(["export", "--dir", "run", "out.jsonl"]) == 0
    with Store(StoreSettings(), unpacked / "run") as store:
        run = store.run("kept")
        assert query(store, "SELECT * FROM evals WHERE on_curve = 0") == []  # its curve goes on
        run.blobs.get_folder(versions.stored_version(run, 3).checkpoint, unpacked / "third")
    moments = read_tensors("third", "optimizer")
    assert {value.item() for name, value in moments.items() if name.endswith("/step")} == {3}


@pytest.mark.parametrize("unpacked", [Path(__file__).with_name("0004.tar.xz")], indirect=True)
def test_a_branch_goes_on_from_its_checkpoint(unpacked, monkeypatch):
    local_workers.install(monkeypatch)
    assert main(["branch", "kept.yaml", "--step", "2", "--name", "new", "learner.max_steps=3"]) == 0
    assert main(["verify", "--dir", "run"]) == 0
    with Store(StoreSettings(), unpacked / "run") as store:
        run = store.run("new")
        run.blobs.get_folder(versions.stored_version(run, 3).checkpoint, unpacked / "third")
    moments = read_tensors("third", "optimizer")
    assert {value.item() for name, value in moments.items() if name.endswith("/step")} == {3}


def test_it_is_known_to_have_had_no_predictor(unpacked):
    with Store(StoreSettings(), unpacked / "run") as store:
        row = store.run("kept").row()
    past = PreviousState(row.status, row.reason, row.config, row.identity, 2, True)
    [clash] = clashes(["model.glimpse"], {"model.glimpse": "new"}, past)
    assert clash.startswith("model.glimpse")


def test_the_same_rows_are_migrated_on_postgres(unpacked, new_server_store):
    settings, tables = new_server_store(), sa.MetaData()
    engine = sa.create_engine(settings.database_url.replace(":", "+psycopg:", 1))
    with closing(sqlite3.connect("run/rollbook.db")) as old, engine.begin() as db:
        old.row_factory = sqlite3.Row
        migrations.upgrade(db, old.execute("SELECT * FROM rb_schema").fetchone()[0])
        tables.reflect(db, only=lambda name, _: name != "rb_schema")
        for table in tables.sorted_tables:
            if rows := list(map(dict, old.execute(f"SELECT * FROM {table.name}"))):
                db.execute(table.insert(), rows)
    engine.dispose()
    with Store(settings, unpacked / "run") as store:
        assert_views_as_recorded(store)

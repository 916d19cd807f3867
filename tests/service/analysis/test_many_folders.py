"""The default layout, in which each run has a folder and a database of its own."""

import shutil
import sqlite3
from contextlib import ExitStack, closing

import pytest
from fastapi.testclient import TestClient

from rollbook.api.app import create_app
from rollbook.catalog import Catalog
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.records import SimulatedRun


@pytest.fixture
def client(here):
    with Catalog(here / "runs") as catalog:
        yield TestClient(create_app(catalog), base_url="http://127.0.0.1")


def listed(client, **query):
    page = client.get("/v1/runs", params=query).raise_for_status().json()
    rest = listed(client, **query | {"after": page["next"]}) if page["next"] else []
    return [each["run"] for each in page["items"]] + rest


def spoil(here):
    """Add a store that is no database, a newer one, and one that has lost a table."""
    for name, damage in (
        ("newer", "UPDATE rb_schema SET version_num = '9999'"),
        ("torn", "UPDATE rb_runs SET name = 'torn'; DROP TABLE rb_versions"),
    ):
        folder = shutil.copytree(here / "runs/hacked", here / "runs" / name)
        with closing(sqlite3.connect(folder / "rollbook.db")) as db:
            db.executescript(damage)
    (here / "runs/junk").mkdir()
    (here / "runs/junk/rollbook.db").write_text("not a database" * 100)


def test_one_server_has_every_folder_and_the_runs_that_start_later(client, here):
    assert listed(client, limit=1) == ["mended", "hacked"]
    with ExitStack() as stack:
        played = {}
        for folder in ("a", "b"):
            shutil.copytree(here / "empty", here / "runs" / folder)
            store = stack.enter_context(Store(StoreSettings(), here / "runs" / folder))
            played[folder] = SimulatedRun(stack, store, StalenessBudget(1, 0, 9), name="twin").run
            assert client.get("/v1/runs/twin").status_code == (200 if folder == "a" else 404)
        assert "Say a:twin or b:twin" in client.post("/v1/runs/twin/pause").json()["detail"]
        assert listed(client, limit=3, order="oldest") == ["hacked", "mended", "a:twin", "b:twin"]
        client.post("/v1/runs/b:twin/pause").raise_for_status()
        assert [run.status() for run in played.values()] == ["running", "paused"]
        assert listed(client, status="paused", name="TWIN") == ["b:twin"]
        assert 'rollbook_run_status{run="b:twin",status="paused"} 1' in client.get("/metrics").text
        played["b"].store.backend.prepare()
        digest = played["b"].media.put(b"picture")
        assert client.get(f"/v1/runs/b:twin/pictures/{digest}").content == b"picture"
        assert client.get(f"/v1/runs/a:twin/pictures/{digest}").status_code == 404


def test_a_folder_that_is_copied_or_made_anew(client, here):
    shutil.copytree(here / "runs/hacked", here / "runs/backup")
    assert sorted(listed(client, limit=1)) == ["backup:hacked", "hacked", "mended"]
    shutil.rmtree(here / "runs/backup")
    shutil.copytree(here / "runs/mended", here / "runs/backup")
    assert sorted(listed(client)) == ["backup:mended", "hacked", "mended"]


def test_stores_that_cannot_be_read_leave_the_others_served(client, here, rollbook):
    spoil(here)
    page = client.get("/v1/runs").json()
    assert [each["run"] for each in page["items"]] == ["mended", "hacked"]
    unreadable = {each["folder"]: each["detail"] for each in page["unreadable"]}
    assert sorted(unreadable) == ["junk", "newer", "torn"]
    assert "newer Rollbook" in unreadable["newer"]
    assert 'rollbook_step{run="hacked"} 30' in client.get("/metrics").text
    statuses = [client.get(path).status_code for path in ("/ready", "/v1/runs/junk")]
    assert statuses == [200, 503]

    lines = [line.split() for line in rollbook("status").splitlines()]
    assert [line[:3] for line in lines[2:4]] == [
        [n, "finished", "30"] for n in ("hacked", "mended")
    ]
    assert [line[0] for line in lines[4:]] == ["warning:"] * 3
    assert rollbook("status", "--run", "mended").startswith("mended: finished, step 30 of 30")
    assert "Kept steps" in rollbook("status", "--dir", "runs/hacked")
    assert "There is no run" in rollbook("status", "--dir", "empty/none", status=1)


def test_the_routes_answer_as_the_commands_do(client, rollbook):
    traced = client.get("/v1/runs/hacked/trace", params={"text": "trust", "examples": 3})
    assert traced.json() == rollbook("trace", "hacked", "--text", "trust", "--json")
    compared = client.get("/v1/compare", params={"run": ["hacked@15", "mended"], "flips": 4})
    assert compared.json() == rollbook("compare", "hacked@15", "mended", "--json")
    for path, status in [
        ("runs/hacked/trace", 422),
        ("runs/hacked/trace?pattern=(", 422),
        ("runs/hacked/trace?where=%00", 422),
        ("compare?run=hacked", 422),
        ("compare?run=hacked&run=runs/mended", 404),  # a caller cannot name a path
    ]:
        assert client.get(f"/v1/{path}").status_code == status, path

"""Opening a database, and what is said when that fails."""

import pytest

from rollbook_core.errors import ConfigError, StoreError
from rollbook_storage.settings import StoreSettings, redact
from rollbook_storage.store import Store
from tests.support.servers import free_port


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


@pytest.mark.parametrize("store", ["servers"], indirect=True)
def test_connections_that_the_server_has_ended_are_replaced(play):
    played = play()
    others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    for use in (played.run.status, lambda: played.query("SELECT 1")):
        played.run.status()
        played.query(f"SELECT pg_terminate_backend(pid, 60000) FROM {others}")
        assert use()

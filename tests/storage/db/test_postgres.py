"""A real primary and its standby, URLs with several hosts, and the login for readers."""

import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest
import sqlalchemy as sa

from rollbook_core.errors import ConfigError, LeaseLostError, StoreError, UnreachableError
from rollbook_storage.db.notifications import ChangeListener
from rollbook_storage.db.postgres import make_url
from rollbook_storage.db.read_role import grant_reading
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support import servers

REFUSE_AT_COMMIT = """
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE '{}'; END $$;
CREATE TABLE hashes (); CREATE CONSTRAINT TRIGGER refusal AFTER INSERT ON hashes
INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse(); INSERT INTO hashes DEFAULT VALUES
"""


@pytest.fixture(scope="module")
def pair(new_server_store):  # which skips these tests where there are no servers
    with servers.replicated_postgres() as replicated:
        yield replicated


@pytest.fixture
def open_store(tmp_path):
    with ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(
            Store(StoreSettings(database_url=url, patience_seconds=60), tmp_path, **options)
        )


def test_a_run_follows_the_primary_from_host_to_host(pair, open_store):
    url = pair()
    store = open_store(url, create=True, retries=True)
    run, hasty = store.ensure_run("before"), open_store(url)
    one_host = open_store(f"{pair.primary.root}/{store.database.url.database}")
    listener = open_store(url, retries=True)
    changes = ChangeListener(listener.database, run.id)

    pair.demote()
    pair.catch_up()
    assert open_store(url).run_names() == ["before"]  # reading needs no primary
    with pytest.raises(UnreachableError, match="read-only"):
        one_host.ensure_run("refused")
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(store.ensure_run, "meanwhile")
        pair.promote()
        writing.result()
    hasty.ensure_run("after")
    listener.ensure_run("after")  # as a worker's heartbeat would
    while changes.wait(0):
        pass
    with run.change():
        pass
    assert changes.wait(60)
    changes.close()

    # And back, by a crash that loses the last write.
    pair.rejoin()
    worker = open_store(url, retries=True)
    worker.database.end_at_failover()
    pair.cut_off_standby()
    lost = worker.ensure_run("lost")
    pair.primary.stop(signal.SIGQUIT)
    pair.promote()
    assert store.run_names() == ["before", "meanwhile", "after"]
    for _ in range(2):
        with pytest.raises(LeaseLostError, match="failed over"), lost.write():
            pass

    # A restart is no failover.
    (successor := open_store(url, retries=True)).database.end_at_failover()
    successor.ensure_run("new")
    pair.primary.stop()
    pair.primary.start()
    assert successor.run_names()[-1] == "new"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:p%40ss@one:5432,two:5433/db?target_session_attrs=primary",
        "postgres://me@one,two:5433,three/db",
        "postgresql://me:a,b@[::1]:5432,[2001:db8::1]:5433/db?sslmode=require",
        "postgresql://%2Fvar%2Frun:5432,two:5433",
    ],
)
def test_a_url_with_several_hosts_means_what_it_does_to_libpq(url):
    engine = sa.create_engine(make_url(url).set(drivername="postgresql+psycopg"))
    options = engine.dialect.create_connect_args(engine.url)[1]
    del options["context"]
    assert options == psycopg.conninfo.conninfo_to_dict(url)


def test_several_hosts_are_named_without_the_password(open_store):
    hosts = f"127.0.0.1:{servers.free_port()},127.0.0.1:{servers.free_port()}"
    for secret, places, kind in (
        ("hunter2", hosts, UnreachableError),
        ("a,b/hunter2", hosts, UnreachableError),
        ("a@hunter2", hosts, ConfigError),
        ("hunter2", "127.0.0.1:x,127.0.0.1:1", ConfigError),
    ):
        with pytest.raises(kind) as caught:
            open_store(f"postgresql://me:{secret}@{places}/db")
        assert "hunter2" not in str(caught.value)
        assert kind is ConfigError or f"me:***@{hosts}/db" in str(caught.value)


@pytest.mark.parametrize(
    ("refusal", "sends_plain"),
    [
        (None, False),
        ("Neon only supports being given plaintext passwords", True),
        ("permission denied", False),
    ],
)
def test_a_plain_password_goes_only_to_a_server_that_asks_for_one(
    new_server_store, open_store, refusal, sends_plain
):
    database = open_store(new_server_store().database_url, create=True).database
    role, password, sent = f"reader_{secrets.token_hex(4)}", "it's-100%s-\\-:odd-hunter2", []

    @sa.event.listens_for(database._engine, "before_cursor_execute")
    def note(_connection, cursor, statement, *_):
        sent.append(statement)
        if refusal and "SCRAM" in statement:
            cursor.execute(REFUSE_AT_COMMIT.format(refusal))

    if refusal and not sends_plain:
        with pytest.raises(StoreError, match=refusal):
            grant_reading(database, role, password)
    else:
        grant_reading(database, role, password)
        url = database.url.set(username=role, password=password).render_as_string(False)
        psycopg.connect(url).close()
    assert ("hunter2" in "".join(sent)) == sends_plain

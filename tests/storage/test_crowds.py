"""What keeps many samplers from getting in each other's way, and what that must not cost."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from rollbook_core.types import Score, Task, Verdict
from rollbook_storage.db import notifications
from rollbook_storage.queues import sampling
from rollbook_storage.queues.tasks import add_dataset
from rollbook_storage.weights import versions


@pytest.fixture
def postgres(store):
    if store.database.is_embedded:
        pytest.skip("SQLite has one writer at a time, and every commit wakes everyone")
    return store


def woken_by(played, write):
    """Return the roles that a write wakes. Notifications arrive in the order of their commits."""
    roles, listener = ("sampler", "rewarder", "learner"), played.store.database.connect_directly()
    driver, whole_run = listener.dbapi_connection, notifications._channel(played.run.id, None)
    channels = {notifications._channel(played.run.id, role): {role} for role in roles}
    channels[whole_run] = set(roles)
    for channel in (*channels, "the_end"):
        driver.execute(f"LISTEN {channel}")
    write()
    with played.run.write() as db:
        db.exec_driver_sql("NOTIFY the_end")
    heard = []
    while "the_end" not in heard:
        heard += [each.channel for each in driver.notifies(timeout=60, stop_after=1)]
    listener.invalidate()
    return {role for channel in heard for role in channels.get(channel, ())}


def until_one_waits_for_a_lock(played, task):
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
    while played.query(waiting + "AND wait_event_type = 'Lock'") == [(0,)]:
        assert not task.done()


def test_each_write_wakes_only_those_whom_it_gives_work(play, postgres):
    played = play()
    assert woken_by(played, lambda: played.submit(played.claim())) == {"rewarder"}
    assert woken_by(played, played.score) == {"learner"}
    assert woken_by(played, played.settle) == set()
    assert woken_by(played, lambda: played.commit(checked=False)) == {"sampler"}
    assert woken_by(played, lambda: versions.record_gap(played.run, 1, 1e-6)) == set()
    assert len(woken_by(played, lambda: played.lifecycle.set_status("paused"))) == 3


def test_samplers_are_woken_when_a_version_has_no_duties_left(play, postgres):
    played = play()
    held_out = add_dataset(played.run, "eval", "e.jsonl", "e", [Task("a", "b")], played.order)
    played.step(checked=False, eval_dataset_id=held_out)
    played.commit(checked=False)
    assert woken_by(played, lambda: versions.record_gap(played.run, 1, 1e-6)) == {"sampler"}
    assert woken_by(played, lambda: played.sampler.claim(1, 1, 2)) == {"sampler"}


def test_in_a_crowd_single_groups_wake_nobody(play, postgres):
    played = play()
    for _ in range(notifications.CROWD):
        played.member("sampler")
    assert woken_by(played, played.fill) == set()
    assert woken_by(played, played.commit) == {"sampler"}


def test_a_member_has_news_after_a_change_and_not_otherwise(play, store):
    store.settings = store.settings.model_copy(update={"lease_seconds": 10_000})
    played = play()
    member = played.member("sampler")
    member.sleep(0)
    assert [member.has_news(), member.has_news()] == [True, False]
    played.lifecycle.set_status("paused")
    member.sleep(60)
    assert member.has_news()


def test_submitting_pinning_and_asking_in_vain_do_not_wait_for_the_runs_lock(play, postgres):
    played = play()
    work, member = played.claim(), played.member("sampler")
    with ThreadPoolExecutor() as pool, played.run.write() as db:
        played.run.lock(db)
        assert pool.submit(played.claim).result(60) == []
        assert len(pool.submit(played.submit, work).result(60)) == len(work)
        assert pool.submit(versions.pin_wanted_version, member).result(60).number == 0


def test_a_rollback_waits_for_a_submission_under_way_and_drops_it(play, postgres, monkeypatch):
    played = play(1, 0)
    played.step()
    work, insert = played.claim(), sampling.insert_trajectories
    halfway, go_on = threading.Event(), threading.Event()

    def slowly(*arguments):
        halfway.set(), go_on.wait(60)
        return insert(*arguments)

    monkeypatch.setattr(sampling, "insert_trajectories", slowly)
    with ThreadPoolExecutor() as pool:
        submitted = pool.submit(played.submit, work)
        halfway.wait(60)
        until_one_waits_for_a_lock(played, pool.submit(played.restart_learner))
        go_on.set()
        assert len(submitted.result()) == 1
    lost = "SELECT status, reason FROM trajectories WHERE policy_version = 1"
    assert played.query(lost) == [("abandoned", "rolled_back")] * 2


def test_clean_up_waits_for_a_pin_under_way(play, postgres):
    played = play(1, 0)
    played.step(), played.step()
    member = played.member("sampler")
    with ThreadPoolExecutor() as pool, played.run.write() as db:
        played.run.lock_files(db, shared=True)
        until_one_waits_for_a_lock(played, pool.submit(played.learner.clean_up, 1))
        member.update(db, version=1)
    with played.run.read() as db:
        assert versions.find_version(db, played.run, 1).files


def test_connections_that_the_server_has_ended_are_replaced(play, postgres):
    played = play()
    others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    for use in (played.run.status, lambda: played.query("SELECT 1")):
        played.run.status()
        played.query(f"SELECT pg_terminate_backend(pid, 60000) FROM {others}")
        assert use()


def test_a_failed_transaction_leaves_nothing_of_its_bulk_writes(play, monkeypatch):
    played = play(1, 0)
    work, insert = played.claim(), sampling.insert_trajectories
    monkeypatch.setattr(sampling, "insert_trajectories", lambda *a: insert(*a) and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        played.submit(work)
    with played.run.read() as db:
        assert db.scalar(sa.text("SELECT count(*) FROM rb_payloads")) == 0


def test_bulk_writes_store_awkward_values_as_single_ones_do(play):
    played = play(1, 0)
    played.submit(played.claim(), completion="a\0b\ud800 100% {é}\\")
    [(lease, group)] = played.rewarder.claim(1).items()
    scores = Score("f", "1", 1.0), Score("f", "1", math.inf, "x\0"), Score("g", "1", 2)
    played.rewarder.submit({lease: {each.id: Verdict(None, scores) for each in group.records}})
    assert played.query("SELECT DISTINCT completion, reward FROM trajectories") == [
        ("a\ufffdb\ufffd 100% {é}\\", None)
    ]
    assert played.query("SELECT DISTINCT function, value, error FROM scores ORDER BY 1") == [
        ("f", None, "x\ufffd"),
        ("g", 2.0, None),
    ]

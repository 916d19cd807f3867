"""A write wakes the workers that it gives work, and no others."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rollbook_core.types import Task
from rollbook_storage.db import notifications
from rollbook_storage.queues.tasks import add_dataset
from rollbook_storage.weights import versions

# On SQLite every commit wakes everyone.
on_postgres = pytest.mark.parametrize("store", ["servers"], indirect=True)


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


def test_a_waiting_worker_is_woken_by_a_write(play):
    played = play()
    session = played.new_session("rewarder")
    session.sleep(0)
    with ThreadPoolExecutor() as pool:
        asleep = pool.submit(session.sleep, 500)
        played.submit(played.claim())
        assert asleep.result(timeout=60) is None


@on_postgres
def test_each_write_wakes_only_those_whom_it_gives_work(play):
    played = play()
    assert woken_by(played, lambda: played.submit(played.claim())) == {"rewarder"}
    assert woken_by(played, played.score) == {"learner"}
    assert woken_by(played, played.store_advantages) == set()
    assert woken_by(played, lambda: played.commit(checked=False)) == {"sampler"}
    assert woken_by(played, lambda: versions.record_gap(played.run, 1, 1e-6)) == set()
    assert len(woken_by(played, lambda: played.lifecycle.set_status("paused"))) == 3


@on_postgres
def test_samplers_are_woken_when_a_version_needs_no_more_sampling(play):
    played = play()
    held_out = add_dataset(played.run, "eval", "e.jsonl", "e", [Task("a", "b")], played.order)
    played.step(checked=False, eval_dataset_id=held_out)
    played.commit(checked=False)
    assert woken_by(played, lambda: versions.record_gap(played.run, 1, 1e-6)) == {"sampler"}
    assert woken_by(played, lambda: played.sampler.claim(1, 1, 2)) == {"sampler"}


@on_postgres
def test_with_many_samplers_single_groups_wake_nobody(play):
    played = play()
    for _ in range(notifications.MANY_SAMPLERS):
        played.new_session("sampler")
    assert woken_by(played, played.fill) == set()
    assert woken_by(played, played.commit) == {"sampler"}


def test_a_session_is_told_to_poll_after_a_change_and_not_otherwise(play, store):
    store.settings = store.settings.model_copy(update={"lease_seconds": 10_000})
    played = play()
    session = played.new_session("sampler")
    session.sleep(0)
    assert [session.should_poll(), session.should_poll()] == [True, False]
    played.lifecycle.set_status("paused")
    session.sleep(60)
    assert session.should_poll()

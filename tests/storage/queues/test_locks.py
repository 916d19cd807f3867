"""Who waits for whom on Postgres. SQLite has one writer at a time."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollbook_storage.db.schema import groups
from rollbook_storage.queues import sampling
from rollbook_storage.weights import versions

pytestmark = pytest.mark.parametrize("store", ["servers"], indirect=True)


def until_one_waits_for_a_lock(played, task):
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
    while played.query(waiting + "AND wait_event_type = 'Lock'") == [(0,)]:
        assert not task.done()


def test_a_claim_passes_over_locked_groups_instead_of_waiting(play):
    played = play()
    first, *others = played.claim()
    played.submit([first, *others])
    with played.run.write() as db:
        db.execute(groups.select().where(groups.c.id == first.lease.group_id).with_for_update())
        taken = played.rewarder.claim(100)
    assert [lease.group_id for lease in taken] == [work.lease.group_id for work in others]


def test_submitting_pinning_and_asking_in_vain_do_not_wait_for_the_runs_lock(play):
    played = play()
    work, session = played.claim(), played.new_session("sampler")
    with ThreadPoolExecutor() as pool, played.run.write() as db:
        played.run.lock(db)
        assert pool.submit(played.claim).result(60) == []
        assert len(pool.submit(played.submit, work).result(60)) == len(work)
        assert pool.submit(versions.pin_wanted_version, session).result(60).number == 0


def test_a_rollback_waits_for_a_submission_under_way_and_drops_it(play, monkeypatch):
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


def test_clean_up_waits_for_a_pin_under_way(play):
    played = play(1, 0)
    played.step(), played.step()
    session = played.new_session("sampler")
    with ThreadPoolExecutor() as pool, played.run.write() as db:
        played.run.lock_files(db, shared=True)
        until_one_waits_for_a_lock(played, pool.submit(played.learner.clean_up, 1))
        session.update(db, version=1)
    with played.run.read() as db:
        assert versions.find_version(db, played.run, 1).files

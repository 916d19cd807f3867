"""One worker holds a group at a time, and a worker that was replaced cannot write."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollbook_core.errors import (
    LeaseLostError,
)
from rollbook_core.types import (
    Verdict,
)
from rollbook_storage.queues.leases import MAX_LOST_LEASES
from rollbook_storage.queues.sampling import SamplingQueue
from rollbook_storage.queues.scoring import ScoringQueue
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.weights.keeping import Retention


def test_a_sampler_that_wakes_after_its_lease_expired_is_refused(play):
    played = play(1, 0)
    frozen, frozen_session = played.new_sampler(), played.latest
    late = played.claim(sampler=frozen)
    assert played.claim() == []
    played.expire(frozen_session)

    again = played.claim()

    assert [work.task for work in again] == [work.task for work in late]
    assert played.submit(late, frozen, completion="late") == set()
    assert played.submit(again, completion="on time") == {again[0].lease.group_id}
    assert played.submit(late, frozen, completion="later") == set()
    assert played.query("SELECT completion FROM trajectories") == [("on time",)] * 2


def test_submitting_twice_stores_once(play):
    played = play(1, 0)
    work = played.claim()
    played.submit(work)
    played.rewarder.claim(1)
    assert played.submit(work) == set()
    assert played.query("SELECT count(*) FROM trajectories") == [(2,)]


def test_a_late_rewarder_is_refused(play):
    played = play(1, 0)
    played.submit(played.claim())
    frozen = ScoringQueue(played.new_session("rewarder"))
    [(lease, group)] = frozen.claim(1).items()
    played.expire(played.latest)
    played.score(lambda _: 1.0)

    assert (
        frozen.submit({lease: {record.id: Verdict(0.0, ()) for record in group.records}}) == set()
    )
    assert played.query("SELECT reward FROM trajectories") == [(1.0,)] * 2


def test_workers_racing_for_work_get_each_group_once_and_no_more_than_the_budget(play):
    played = play(10, 2)
    start = threading.Barrier(4)

    def drain(claim):
        start.wait()
        taken = []
        while more := claim():
            taken += more
        return taken

    with ThreadPoolExecutor(4) as pool:
        samplers = [played.new_sampler() for _ in range(4)]
        shares = list(pool.map(drain, [lambda s=s: played.claim(2, s) for s in samplers]))
        work = [each for share in shares for each in share]
        assert sorted(each.position for each in work) == list(range(30))
        played.submit(work)
        rewarders = [ScoringQueue(played.new_session("rewarder")) for _ in range(4)]
        shares = list(pool.map(drain, [lambda r=r: list(r.claim(2)) for r in rewarders]))
    scored = [lease.group_id for share in shares for lease in share]
    assert sorted(scored) == sorted(each.lease.group_id for each in work)


def test_a_worker_that_leaves_hands_its_work_back_at_once(play):
    played = play(2, 0)
    with WorkerSession(played.run, "sampler") as session:
        queue = SamplingQueue(session, played.staleness_budget, played.order)
        taken = played.claim(sampler=queue)
    assert [work.task for work in played.claim()] == [work.task for work in taken]


def test_a_task_that_keeps_killing_workers_ends_with_a_reason(play):
    played = play(1, 0)
    for _ in range(MAX_LOST_LEASES):
        assert [work.position for work in played.claim(sampler=played.new_sampler())] == [0]
        played.expire(played.latest)
    assert [work.position for work in played.claim()] == [1]
    assert played.query("SELECT status, reason FROM tasks WHERE key = '0'") == [
        ("failed", "workers_died")
    ]


def test_a_replaced_learner_cannot_commit_or_clean_up(play):
    played = play()
    played.fill()
    stale = played.learner
    played.restart_learner()
    played.learner = stale
    for write in (played.commit, lambda: stale.clean_up(Retention(1))):
        with pytest.raises(LeaseLostError):
            write()
    assert played.query("SELECT count(*) FROM steps") == [(0,)]
    assert played.query("SELECT max(trained_count) FROM trajectories") == [(0,)]

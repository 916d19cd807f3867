"""Tasks that arrive through the API while a run is live."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollbook_core.errors import ConflictError, QueueFullError
from rollbook_core.types import Task
from rollbook_storage.queues.posted_tasks import Posting, cancel_task, find_task, post_tasks
from rollbook_storage.queues.tasks import TaskOrder


def post(played, *keys, priority=0, most=1000):
    postings = [Posting(Task(key, f"do {key}"), priority, key, "same") for key in keys]
    return [receipt.task_id for receipt in post_tasks(played.run, postings, most)]


def test_posted_tasks_are_drawn_once_by_priority_around_those_of_the_file(play):
    played, draw = play(100, tasks=2, order=TaskOrder(None, 1)), random.Random(0)
    priorities = {f"p{n}": draw.choice([-1_000_000, -1, 0, 1, 7, 1_000_000]) for n in range(20)}
    ids = {key: post(played, key, priority=value)[0] for key, value in priorities.items()}
    ranks = priorities | {"0": -0.5, "1": -0.5}
    drawn = [work.task.key for _ in range(12) for work in played.claim(3)]
    assert drawn == sorted(ranks, key=lambda key: -ranks[key])
    assert {key: find_task(played.run, i)["priority"] for key, i in ids.items()} == priorities


def test_racing_posters_store_each_idempotency_key_once(play):
    played, keys = play(tasks=0), [f"k{n}" for n in range(30)]
    orders = [random.Random(seed).sample(keys * 2, 60) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda order: post(played, *order), orders))
    stored = dict(played.query("SELECT key, task_id FROM tasks"))
    assert played.query("SELECT count(*) FROM tasks") == [(30,)]
    assert answers == [[stored[key] for key in order] for order in orders]


def test_a_refused_batch_leaves_nothing_and_room_comes_back(play):
    played = play(tasks=0)
    first, _, _ = post(played, "a", "b", "c", most=3)
    with pytest.raises(ConflictError, match="'a' was used for another task"):
        post_tasks(
            played.run, [Posting(Task("", "new")), Posting(Task("", "x"), 0, "a", "other")], 9
        )
    with pytest.raises(QueueFullError, match="3 tasks are waiting"):
        post(played, "d", most=3)
    assert post(played, "a", most=3) == [first]
    cancel_task(played.run, first)
    played.claim(1)
    post(played, "d", "e", most=3)
    assert played.query("SELECT key FROM tasks ORDER BY 1") == [(key,) for key in "abcde"]


def test_a_run_that_waits_trains_no_short_step_until_more_tasks_come(play):
    played = play(2, tasks=0, order=TaskOrder(None, waits_for_tasks=True))
    post(played, "a")
    assert played.step() is None
    post(played, "b")
    assert [group.task.key for group in played.step()] == ["a", "b"]
    assert played.step() is None


def test_cancelling_frees_the_batch_slot_and_refuses_the_samplers_late_work(play):
    played = play(2, 0, tasks=0)
    sampling, sampled, waiting, _ = post(played, "sampling", "sampled", "waiting", "next")
    first, second = played.claim()
    played.submit([second])
    for task_id in (sampling, waiting, waiting):
        cancel_task(played.run, task_id)
    with pytest.raises(ConflictError, match="sampled already"):
        cancel_task(played.run, sampled)
    assert played.submit([first]) == set()
    played.lifecycle.retry_skipped_tasks()
    assert [group.task.key for group in played.step()] == ["sampled", "next"]
    cancelled = played.query("SELECT key, status FROM tasks WHERE reason = 'cancelled' ORDER BY 1")
    assert cancelled == [("sampling", "skipped"), ("waiting", "skipped")]


def test_a_group_that_is_back_for_more_rollouts_is_too_late_to_cancel(play):
    played = play(tasks=0)
    [task_id] = post(played, "a")
    played.submit([work := played.claim()[0]])
    played.learner.resample({work.lease.group_id: 1})
    with pytest.raises(ConflictError, match="sampled already"):
        cancel_task(played.run, task_id)
    assert [len(each.slots) for each in played.claim()] == [1]


def test_posted_tasks_outlive_a_restart_that_forgets_the_files(play):
    played = play(tasks=3)
    post(played, "drawn")
    played.claim(2)
    post(played, "waiting")
    played.lifecycle.forget_tasks()
    assert played.query("SELECT key FROM tasks ORDER BY 1") == [("drawn",), ("waiting",)]

"""Storing data sets, and the order in which their tasks are drawn."""

import pytest

from rollbook_core.types import Task
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from tests.support.records import AWKWARD


def test_tasks_come_back_exactly_whatever_they_hold(play, store):
    tasks = [Task(text, text or "p", text, {text: [text, 1.5, None]}) for text in AWKWARD]
    tasks += [Task("chat", [{"role": "user", "content": "hi\0"}], 0), Task("none", "p")]
    add_dataset(store.ensure_run("run"), "train", "file", "digest", tasks, TaskOrder(None))
    assert [work.task for work in play(len(tasks), 0).claim()] == tasks


def test_a_data_set_is_stored_whole_or_not_at_all(play, store):
    def broken():
        yield from (Task(str(i), "p") for i in range(5000))
        raise OSError("unplugged")

    played = play(tasks=3)
    with pytest.raises(OSError, match="unplugged"):
        add_dataset(played.run, "eval", "file", "other", broken(), played.order)
    assert played.query("SELECT count(*) FROM tasks") == [(3,)]


def test_each_epoch_draws_every_task_once_in_a_new_seeded_order(play):
    played = play(7, 5, tasks=10, order=TaskOrder(seed=3, epochs=3))
    drawn = [(work.epoch, work.position) for work in played.claim(4) + played.claim()]
    orders = [[position for epoch, position in drawn if epoch == e] for e in range(3)]
    assert [epoch for epoch, _ in drawn] == [0] * 10 + [1] * 10 + [2] * 10
    assert all(sorted(order) == list(range(10)) for order in orders)
    assert len({tuple(order) for order in [*orders, range(10)]}) == 4
    again = play(7, 5, tasks=10, order=TaskOrder(seed=3, epochs=3), name="again")
    assert [(work.epoch, work.position) for work in again.claim()] == drawn


def test_a_large_run_draws_a_few_tasks_ahead_in_order_and_none_without_a_slot(play):
    played = play(100, 1, tasks=500)
    waiting = "SELECT count(*) FROM rb_groups WHERE status = 'queued'"
    drawn, ahead = [], []
    while claimed := played.claim(2):
        drawn += [work.position for work in claimed]
        ahead += played.query(waiting)[0]
    assert drawn == list(range(200))
    assert (max(ahead[:16]), max(ahead), ahead[-1]) == (0, 5, 0)

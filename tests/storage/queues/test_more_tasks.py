"""A stopped run takes more tasks."""

import random
from collections import Counter
from contextlib import ExitStack

import pytest

from rollbook_core.types import Task
from rollbook_storage.queries.audit import audit
from rollbook_storage.queues.more_tasks import MissingTasksError, extend_training_set
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TaskOrder
from tests.support.records import SimulatedRun

SOURCES = "SELECT source, added_step, count(*) FROM tasks GROUP BY 1, 2 ORDER BY 3 DESC"


def tasks(numbers):
    return [Task(str(key), f"task {n}", str(n)) for key, n in enumerate(numbers)]


def train(played, steps=1000):
    """Return each trained task's number and epoch, until the tasks or the steps are used up."""
    trained = []
    while steps and (batch := played.step(checkpoint=True)):
        trained += [(int(group.task.answer), group.epoch) for group in batch]
        steps -= 1
    return trained


@pytest.fixture
def start(store):
    with ExitStack() as stack:
        yield lambda order, name="run": SimulatedRun(
            stack, store, StalenessBudget(2, 0, 99), tasks=4, order=order, name=name
        )


def test_new_tasks_join_the_present_epoch_and_none_is_trained_twice_in_one(start):
    rng = random.Random(0)
    for steps, joined in [(1, 0), (3, 1), (6, 2)]:  # after six, all three epochs are over
        played = start(TaskOrder(seed=steps, epochs=3), f"after {steps}")
        trained, numbers = train(played, steps), rng.sample(range(6), 6)

        assert extend_training_set(played.run, "more", "new", tasks(numbers), played.order) == 2

        expected = [(n, epoch) for n in range(6) for epoch in range(joined if n > 3 else 0, 3)]
        assert Counter(trained + train(played)) == Counter(expected)
        assert not [check for check in audit(played.run, blobs=False) if check.violations]


def test_unshuffled_tasks_then_follow_the_new_file_and_keep_their_source(start):
    played = start(TaskOrder(None, epochs=2))
    assert train(played, 1) == [(0, 0), (1, 0)]

    extend_training_set(played.run, "more.csv", "new", tasks([9, 0, 1, 3, 3, 2]), played.order)

    assert [n for n, _ in train(played)] == [9, 3, 3, 2, 9, 0, 1, 3, 3, 2]
    assert played.query(SOURCES) == [("tasks.jsonl", None, 4), ("more.csv", 1, 2)]


def test_a_missing_task_refuses_them_all_unless_it_is_now_held_out(start):
    played = start(TaskOrder(None))
    with pytest.raises(MissingTasksError) as refused:
        extend_training_set(played.run, "more", "new", tasks([0, 3, 7]), played.order)
    assert (refused.value.count, refused.value.first.prompt) == (2, "task 1")
    assert played.query(SOURCES) == [("tasks.jsonl", None, 4)]

    content, held_out = tasks([0, 3, 7]), tasks([1, 2])
    assert extend_training_set(played.run, "more", "new", content, played.order, held_out) == 1

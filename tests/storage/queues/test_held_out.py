"""Held-out tasks stay out of training."""

import pytest

from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.types import Task
from rollbook_storage.queries import reports
from rollbook_storage.queries.audit import check_rows
from rollbook_storage.queues import evals
from rollbook_storage.queues.held_out import Overlap, TaskMatcher, hold_out
from rollbook_storage.queues.posted_tasks import Posting, post_tasks
from rollbook_storage.queues.tasks import TaskOrder, add_dataset

SKIPPED = "SELECT key FROM tasks WHERE reason = '{}' ORDER BY task_id"


def held_out(played, count=3):
    tasks = [Task(str(i), "question") for i in range(count)]
    return add_dataset(played.run, "eval", "eval.jsonl", "digest", tasks, played.order)


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def is_same(held_out, other, reads=None, **sampler):
    matcher = TaskMatcher({"sampler": sampler}, reads)
    return not matcher.keys(held_out).isdisjoint(matcher.lookup_keys(other))


def add_eval(run, prompts, name="held-out"):
    content = [Task(f"e{i}", prompt) for i, prompt in enumerate(prompts)]
    return add_dataset(run, "eval", f"{name}.jsonl", name, content, TaskOrder(None))


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("2 + 2?", " 2 +  2?\r\n", True),
        ("caf\u00e9?", "cafe\u0301?", True),
        ("2 + 2?", chat("u 2 + 2?"), True),
        ("2 + 2?", chat("s Be brief.", "u 2 + 2?"), True),
        ("2 + 2?", chat("s Be brief.", "u 2 + 2?", "a 4", "u Sure?"), True),
        ("2 + 2?", chat("u 2 + 2?", "a It is"), True),
        ("2 + 2?", "2 + 3?", False),
        ("Reverse abc", "Reverse ABC", False),
        ("Sure?", chat("u 2 + 2?", "a 4", "u Sure?"), False),
        (chat("s A poem.", "u Sum it up."), chat("s A story.", "u Sum it up."), False),
        (chat("u Hi", "a Hello", "u 2 + 2?"), chat("u Hi", "a Hello", "u 3 + 3?"), False),
    ],
)
def test_tasks_are_the_same_if_they_ask_the_same(one, other, same):
    first, second = Task("a", one, "4", {"id": 1}), Task("b", other, "#### 4")
    assert is_same(first, second) == is_same(second, first) == same


def test_pictures_and_what_an_environment_is_given_tell_tasks_apart():
    def task(prompt="Guess.", **columns):
        return Task("key", prompt, None, columns)

    red, blue = ({SHOWN: [{"digest": name}]} for name in ("red", "blue"))
    assert is_same(task(**red), task("<image>Guess.", **red, image_paths=["copy.png"]))
    assert not is_same(task(**red), task(**blue))
    assert is_same(task(highest=3, id=1), task(highest=3, id=2), environment="game.py:Game")
    assert not is_same(task(highest=3), task(highest=4), environment="game.py:Game")
    for reads, same in ((["seed"], True), (["seed", "id"], False)):
        assert is_same(task(id=1, name="a"), task(id=2, name="b"), reads, environment="G") == same
    assert is_same(task(highest=3), task(), ["highest"], environment="G", enable_sampling=False)
    assert is_same(task(), task("Guess.<EXPERIENCE>It is 3."), remove_experience=True)


def test_rows_that_are_all_alike_stand_for_episodes_that_an_environment_draws():
    rows = [(i, Task(str(i), "Play.")) for i in range(3)]
    assert TaskMatcher({"sampler": {"environment": "G"}}, ["seed"]).keys_by_id(rows) == {}
    assert len(TaskMatcher({}).keys_by_id(rows)) == 3


def test_a_task_that_is_held_out_is_not_drawn_from_a_file_or_from_the_api(play):
    played = play(2, 0, 10, tasks=4)
    post_tasks(played.run, [Posting(Task("early", "task 9"))], 10)
    dataset = add_eval(played.run, ["task 0", "task 2", "task 9"])
    assert hold_out(played.run, {}, [dataset]) == Overlap(3, 2, 0, 3)
    late = [Posting(Task("late", chat("u task 9"))), Posting(Task("new", "task 10"))]
    assert [receipt.held_out for receipt in post_tasks(played.run, late, 10)] == [True, False]
    played.lifecycle.retry_skipped_tasks()

    trained = {group.task.key for _ in range(3) for group in played.step()}

    assert trained == {"1", "3", "new"}
    assert played.query(SKIPPED.format("held_out")) == [("0",), ("2",), ("early",), ("late",)]
    assert reports.count_held_out(played.run) == 4


def test_a_posted_picture_is_recognised_once_it_is_fitted(play):
    played = play(2, 0, 10, tasks=2)
    shown = Task("e", "Which?", None, {SHOWN: [{"digest": "red"}]})
    hold_out(played.run, {}, [add_dataset(played.run, "eval", "e", "e", [shown], played.order)])
    post_tasks(played.run, [Posting(Task("p", "Which?", None, {"image_paths": ["sha256:1"]}))], 9)
    posted = played.claim()[0]
    played.sampler.replace_task(posted.lease, Task("p", "Which?", None, shown.columns))
    assert played.submit([posted]) == set()
    assert played.query(SKIPPED.format("held_out")) == [("p",)]


def test_held_out_tasks_named_later_are_dropped_if_waiting_and_not_evaluated_if_trained(play):
    played = play(2, 1, 10, tasks=8)
    played.step(checkpoint=True)  # trains tasks 0 and 1, while 2 and 3 wait
    dataset = add_eval(played.run, ["task 1", "task 2", "task 7"])

    assert hold_out(played.run, {}, [dataset]) == Overlap(2, 6, 1, 2)

    evals.request_eval(played.run, dataset, played.version.number)
    assert {group.task.key for _ in range(2) for group in played.step()} == {"3", "4", "5", "6"}
    assert played.query(SKIPPED.format("trained_on")) == [("e0",)]
    assert played.query("SELECT tasks, unscored FROM evals") == [(2, 0)]
    assert [finding for finding in check_rows(played.run) if finding.violations] == []

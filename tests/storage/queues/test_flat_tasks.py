"""A task whose rollouts keep getting equal rewards is set aside, and can come back."""

from dataclasses import replace

from rollbook_storage.queries.audit import audit
from rollbook_storage.queries.reports import unusable_tasks
from rollbook_storage.queues.tasks import TaskOrder, epochs_drawn

ORDER = TaskOrder(None, skip_flat_after=2)
SKIPPED = "SELECT key, reason FROM tasks WHERE status = 'skipped'"


def step(played, reward, **options):
    """Train on one group whose rollouts all get `reward`, or differ; return its task."""
    [work] = played.claim(1)
    played.submit([work])
    played.score(lambda place: float(place) if reward == "differ" else reward)
    played.store_advantages()
    played.commit(**options)
    return work.task.key


def test_a_task_whose_last_groups_were_flat_is_not_drawn_again(play):
    played = play(1, 0, tasks=2, order=ORDER)
    rewards = [1.0, 1.0, 0.0, "differ", 1.0, "differ", 1.0]
    assert [step(played, reward) for reward in rewards] == list("0101111")
    assert played.query(SKIPPED) == [("0", "stayed_flat")]
    assert unusable_tasks(played.run) == [{"split": "train", "reason": "stayed_flat", "tasks": 1}]
    assert [f for f in audit(played.run) if f.violations] == []


def test_without_the_setting_flat_tasks_go_on(play):
    played = play(1, 0, tasks=1)
    assert [step(played, 1.0) for _ in range(4)] == list("0000")


def test_failed_rewards_neither_make_nor_break_a_streak(play):
    played = play(1, 0, tasks=1, order=ORDER)
    for reward in (1.0, None, None):
        step(played, reward)
    assert played.query(SKIPPED) == []
    step(played, 1.0)
    assert played.query(SKIPPED) == [("0", "stayed_flat")]


def test_the_tasks_are_used_up_once_all_are_flat(play):
    played = play(1, 0, tasks=1, order=ORDER)
    step(played, 1.0), step(played, 1.0)
    assert played.claim() == []
    assert played.learner.next_batch() == []
    with played.run.read() as db:
        assert epochs_drawn(db, played.run) == 2


def test_a_flat_task_stays_out_after_a_resume_until_the_setting_changes(play):
    played = play(1, 0, tasks=1, order=ORDER)
    step(played, 1.0), step(played, 1.0, checkpoint=True)
    played.lifecycle.retry_skipped_tasks()
    played.restart_learner()
    assert played.claim() == []

    played.order = replace(ORDER, skip_flat_after=None)
    played.restart_learner()
    assert [work.epoch for work in played.claim()] == [2]


def test_a_task_that_comes_back_joins_the_present_epoch(play):
    played = play(1, 0, tasks=2, order=ORDER)
    for reward in [1.0, "differ", 1.0, *["differ"] * 4]:
        step(played, reward, checkpoint=True)
    played.order = replace(ORDER, skip_flat_after=None)
    played.restart_learner()
    assert [step(played, "differ") for _ in range(4)] == list("0101")
    missed = "SELECT epoch FROM rb_groups WHERE reason = 'stayed_flat' ORDER BY 1"
    assert played.query(missed) == [(2,), (3,), (4,)]
    assert [f for f in audit(played.run) if f.violations] == []


def test_groups_that_were_rolled_back_do_not_count(play):
    played = play(1, 0, tasks=1, order=ORDER)
    step(played, 1.0), step(played, 1.0)
    played.restart_learner()
    assert played.query(SKIPPED) == []

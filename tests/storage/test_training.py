import pytest

from rollbook_core.types import Task
from rollbook_storage.queries import reports
from rollbook_storage.queues.evals import request_eval
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from rollbook_storage.queues.training import StepResult
from rollbook_storage.weights import versions

STATES = "SELECT status, reason, count(*) FROM trajectories GROUP BY 1, 2 ORDER BY 1, 2"
TRAINED_KEYS = """SELECT t.key FROM trajectories j JOIN tasks t USING (task_id)
                  WHERE j.trained_count > 0 GROUP BY j.group_id, t.key"""


def held_out(played, count=3):
    tasks = [Task(str(i), "question") for i in range(count)]
    return add_dataset(played.run, "eval", "eval.jsonl", "digest", tasks, played.order)


def test_sampling_waits_for_a_stalled_learner_and_never_exceeds_the_last_step(play):
    played = play(2, 2, 4)
    first = played.claim()
    assert len(first) == 6
    played.submit(first)
    assert played.claim() == []
    played.step()
    assert len(played.claim()) == 2
    played.commit()
    assert played.claim() == []


def test_a_trajectory_counts_as_trained_only_when_its_step_commits(play):
    played = play(2, 0)
    played.fill()
    ids = [group.id for group in played.learner.next_batch()]
    with pytest.raises(Exception, match=r"(?i)foreign key"):
        played.learner.commit(StepResult([*ids, 999], 0.5, 4, 0, 1.0), "lora")
    assert played.query(STATES) == [("ready", None, 4)]
    assert played.query("SELECT max(policy_version) FROM policy_versions") == [(0,)]

    played.commit()
    assert played.query(
        "SELECT DISTINCT status, trained_count, trained_step FROM trajectories"
    ) == [("trained", 1, 1)]
    assert played.query("SELECT step, reward, loss, logprob_gap FROM steps") == [
        (1, 0.5, 0.5, 1e-6)
    ]


def test_each_epoch_draws_every_task_once_in_a_new_seeded_order(play):
    played = play(7, 5, tasks=10, order=TaskOrder(seed=3, epochs=3))
    drawn = [(work.epoch, work.position) for work in played.claim(4) + played.claim()]
    orders = [[position for epoch, position in drawn if epoch == e] for e in range(3)]
    assert [epoch for epoch, _ in drawn] == [0] * 10 + [1] * 10 + [2] * 10
    assert all(sorted(order) == list(range(10)) for order in orders)
    assert len({tuple(order) for order in [*orders, range(10)]}) == 4
    again = play(7, 5, tasks=10, order=TaskOrder(seed=3, epochs=3), name="again")
    assert [(work.epoch, work.position) for work in again.claim()] == drawn


def test_flat_groups_are_replaced_up_to_a_limit_and_count_in_the_steps_reward(play):
    played = play(2, 0, 100, 1, 1, 3)
    for _ in range(3):
        assert played.learner.next_batch() is None
        played.submit(played.claim())
        played.score(lambda _: 1.0)
        played.settle("zero_advantage")
    assert played.claim() == []
    assert len(played.commit(skip_reason="nothing_to_train")) == 2

    assert played.query(STATES) == [("abandoned", "zero_advantage", 10)]
    metrics = reports.step_metrics(played.run, 1)
    assert (metrics["replaced_groups"], metrics["reward/f"], metrics["reward/f/std"]) == (3, 1, 0)


def test_a_failed_score_is_null_and_its_slot_can_be_sampled_again(play):
    played = play(1, 0)
    played.submit(played.claim())
    played.score(lambda place: None if place else 1.0)
    [group] = played.learner.scored_groups()
    played.learner.resample({group.id: 1})
    assert played.learner.next_batch() is None

    [repair] = played.claim()
    assert (repair.lease.group_id, repair.slots) == (group.id, range(2, 3))
    played.submit([repair])
    played.score(lambda _: 0.0)
    assert played.query(
        "SELECT reward, reason, error FROM trajectories JOIN scores USING (trajectory_id) "
        "ORDER BY trajectory_id"
    ) == [(1.0, None, None), (None, "no_score", "it broke"), (0.0, None, None)]


def test_replay_uses_each_group_as_often_and_as_far_apart_as_asked(play):
    played = play(2, 2, 100, 2, 2)
    batches = [[group.position for group in played.step()] for _ in range(6)]
    assert batches == [[0, 1], [2, 3], [0, 1], [2, 3], [4, 5], [6, 7]]
    assert played.query(
        "SELECT DISTINCT trained_count, trained_step FROM trajectories "
        "WHERE trained_count > 0 ORDER BY 2"
    ) == [(2, 3), (2, 4), (1, 5), (1, 6)]


def test_after_a_rollback_each_task_is_trained_once_and_no_version_number_is_reused(play):
    played = play(2, 1, 10)
    for step in range(1, 9):
        played.step(checkpoint=step == 5)
    in_flight = played.claim()

    played.restart_learner()

    assert (played.version.number, played.version.step) == (5, 5)
    assert played.query("SELECT max(step) FROM steps") == [(5,)]
    assert played.query("SELECT max(trained_step) FROM trajectories") == [(5,)]
    assert played.submit(in_flight, version=8) == set()
    assert played.sampler.claim(8, 100, 2) == []
    for _ in range(5):
        played.step()
    assert played.query("SELECT step, policy_version FROM steps WHERE step > 4 ORDER BY 1") == [
        (5, 5), (6, 9), (7, 10), (8, 11), (9, 12), (10, 13),
    ]  # fmt: skip
    assert sorted(int(key) for (key,) in played.query(TRAINED_KEYS)) == list(range(20))
    assert played.query("SELECT max(max_staleness) FROM steps") == [(1,)]
    assert played.query(
        "SELECT DISTINCT status, reason FROM trajectories WHERE policy_version IN (6, 7, 8)"
    ) == [("abandoned", "rolled_back")]


def test_a_rollback_restores_replay_counts_and_undoes_skipped_steps(play):
    played = play(1, 2, 100, 2, 1)
    played.step(checkpoint=True)
    played.step()
    played.step(skip_reason="non_finite_gradient")
    played.restart_learner()
    assert played.query(
        "SELECT DISTINCT status, trained_count, trained_step FROM trajectories "
        "WHERE policy_version <= 1 ORDER BY 1"
    ) == [("scored", 0, None), ("trained", 1, 1)]
    assert [[group.position for group in played.step()] for _ in range(3)] == [[0], [1], [1]]


def test_resuming_with_a_tighter_bound_samples_the_stale_tasks_again(play):
    played = play(1, 3)
    played.step(checkpoint=True)
    played.staleness_budget = StalenessBudget(1, 0, 100)
    played.sampler = played.new_sampler()
    played.restart_learner()
    assert played.commit() is None
    assert [played.step()[0].position for _ in range(4)] == [1, 2, 3, 4]
    assert played.query(STATES) == [("abandoned", "stale", 6), ("trained", None, 10)]


def test_an_evaluation_is_of_one_version_and_shows_only_when_whole(play):
    played = play(1, 1, 2)
    dataset = held_out(played)
    played.fill()
    played.commit(eval_dataset_id=dataset)
    played.commit()

    assert versions.wanted_version(played.run) == 1
    assert played.sampler.claim(2, 100, 2) == []
    *most, last = played.sampler.claim(1, 100, 2)
    assert versions.wanted_version(played.run) == 2
    played.submit(most, version=1)
    played.score(lambda _: 1.0)
    assert played.query("SELECT * FROM evals") == []
    assert played.lifecycle.has_duties_left()
    played.sampler.skip(last.lease, "prompt_too_long")

    assert played.query("SELECT step, reward, tasks, unscored FROM evals") == [(1, 1.0, 2, 1)]
    assert not played.lifecycle.has_duties_left()
    assert request_eval(played.run, dataset, 1) == reports.evals(played.run)[0]["eval_id"]
    assert played.learner.scored_groups() == []


def test_when_a_run_finishes_everything_has_an_end_and_a_reason(play):
    played = play(1, 2, tasks=5)
    played.sampler.skip(played.claim(1)[0].lease, "prompt_too_long")
    played.step()
    played.lifecycle.close_leftovers()
    played.lifecycle.set_status("finished")
    assert played.query(STATES) == [("abandoned", "run_finished", 4), ("trained", None, 2)]
    assert played.query("SELECT status, reason FROM tasks ORDER BY task_id") == [
        ("skipped", "prompt_too_long"),
        ("completed", None),
        *[("completed", "run_finished")] * 2,
        ("unused", "run_finished"),
    ]


def test_flat_groups_beyond_one_steps_allowance_are_replaced_in_the_next(play):
    played = play(1, 3, 100, 1, 1, 1)
    work = played.claim()
    for assignment, reason in zip(work, ["zero_advantage", None] * 2, strict=True):
        played.submit([assignment])
        played.score()
        played.settle(reason)
    assert [played.commit()[0].position for _ in range(2)] == [1, 3]

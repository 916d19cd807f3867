"""Admission, batches and commits."""

import pytest

from rollbook_storage.queries import reports
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.training import StepResult

STATES = "SELECT status, reason, count(*) FROM trajectories GROUP BY 1, 2 ORDER BY 1, 2"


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


def test_flat_groups_are_replaced_up_to_a_limit_and_count_in_the_steps_reward(play):
    played = play(2, 0, 100, 1, 1, 3)
    for _ in range(3):
        assert played.learner.next_batch() is None
        played.submit(played.claim())
        played.score(lambda _: 1.0)
        played.store_advantages("zero_advantage")
    assert played.claim() == []
    assert len(played.commit(skip_reason="nothing_to_train")) == 2

    assert played.query(STATES) == [("abandoned", "zero_advantage", 10)]
    metrics = reports.step_metrics(played.run, 1)
    assert (metrics["replaced_groups"], metrics["reward/f"], metrics["reward/f/std"]) == (3, 1, 0)


def test_flat_groups_beyond_one_steps_allowance_are_replaced_in_the_next(play):
    played = play(1, 3, 100, 1, 1, 1)
    work = played.claim()
    for assignment, reason in zip(work, ["zero_advantage", None] * 2, strict=True):
        played.submit([assignment])
        played.score()
        played.store_advantages(reason)
    assert [played.commit()[0].position for _ in range(2)] == [1, 3]


def test_a_failed_score_is_null_and_its_slot_can_be_sampled_again(play):
    played = play(1, 0)
    played.submit(played.claim())
    played.score(lambda place: None if place else 1.0)
    [group] = played.learner.scored_groups()
    played.learner.resample({group.id: 1})
    assert played.learner.next_batch() is None

    [resample] = played.claim()
    assert (resample.lease.group_id, resample.slots) == (group.id, range(2, 3))
    played.submit([resample])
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


def test_resuming_with_a_tighter_bound_samples_the_stale_tasks_again(play):
    played = play(1, 3)
    played.step(checkpoint=True)
    played.staleness_budget = StalenessBudget(1, 0, 100)
    played.sampler = played.new_sampler()
    played.restart_learner()
    assert played.commit() is None
    assert [played.step()[0].position for _ in range(4)] == [1, 2, 3, 4]
    assert played.query(STATES) == [("abandoned", "stale", 6), ("trained", None, 10)]

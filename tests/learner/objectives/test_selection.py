from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook_core.errors import RunError
from rollbook_core.types import Row, Span
from rollbook_learner.examples import examples_of
from rollbook_learner.objectives.selection import assign_advantages, rollouts_to_resample
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.schedules import Schedule, learning_rate, value_at
from rollbook_learner.settings import LearnerSettings
from tests.support.records import group, trajectory

CUT = trajectory(ending="length")


def judged(rewards, trajectories=None, *, seed=0, max_tokens=None, **options):
    return assign_advantages(
        group(rewards, trajectories), ObjectiveSettings(**options), seed, max_tokens
    ).records


def advantages(*arguments, **options):
    return [record.advantage for record in judged(*arguments, **options)]


def reasons(*arguments, **options):
    return [record.left_out for record in judged(*arguments, **options)]


@pytest.mark.parametrize(
    ("estimator", "best", "rest"),
    [("loo", 1, -1 / 3), ("mean", 0.75, -0.25), ("zscore", 1.4997, -0.4999)],
)
def test_the_estimators_worked_values(estimator, best, rest):
    found = advantages([1, 0, 0, 0], advantage_estimator=estimator)
    assert found == pytest.approx([best, rest, rest, rest], abs=1e-4)


@given(
    st.lists(
        st.tuples(
            st.floats(-5, 5),
            st.sampled_from(["answered", "done", "turns_limit_error", "repetition_error"]),
        ),
        min_size=2,
        max_size=6,
    ),
    st.sampled_from(["zscore", "loo", "mean"]),
)
def test_an_episode_at_a_limit_never_ranks_above_one_that_answered(episodes, estimator):
    rewards, endings = zip(*episodes, strict=True)
    members = [trajectory(ending=ending) for ending in endings]
    found = advantages(rewards, members, advantage_estimator=estimator, drop_zero_advantage=False)
    ranked = [
        (e.endswith("error"), a) for e, a in zip(endings, found, strict=True) if a is not None
    ]
    assert all(a <= b for is_cut, a in ranked for other, b in ranked if is_cut and not other)


@pytest.mark.parametrize("order", [1, -1])
def test_an_episode_at_a_limit_is_never_the_chosen_one_of_a_pair(order):
    members = [trajectory(ending="turns_limit_error"), trajectory(ending="answered")]
    found = advantages([0, -1][::order], members[::order], loss="XPO")
    assert found[::order] == [-1, 1]


def test_a_failure_is_not_a_zero():
    assert advantages([1, None, 0], advantage_estimator="mean") == [0.5, None, -0.5]
    assert reasons([1, None, 0]) == [None, "no_score", None]
    assert reasons([1, None, None]) == ["too_few_scores", "no_score", "no_score"]


@given(st.floats(-1e6, 1e6), st.integers(2, 9), st.sampled_from(["zscore", "loo", "mean"]))
def test_equal_rewards_have_exactly_no_advantage(reward, size, estimator):
    assert reasons([reward] * size, advantage_estimator=estimator) == ["zero_advantage"] * size


def test_flat_groups_and_keeping_them():
    assert reasons([0.5, 0.55], min_reward_spread=0.1) == ["flat_group"] * 2
    assert reasons([0.5, 0.75], min_reward_spread=0.25) == [None] * 2
    assert reasons([1, 1], drop_zero_advantage=False) == [None] * 2


def test_the_sign_clamp_comes_before_scaling_and_the_filters_after():
    options = {"advantage_estimator": "mean", "adv_scaling": 2}
    assert advantages([0.5, 0.0], sign_clamp=True, **options) == [0, -0.5]
    assert advantages([1.0, 0.75], sign_clamp=True, **options) == [0.25, 0]
    rewards = [1.0, 0.5, 0.0]
    assert reasons(rewards, **options) == [None, "zero_advantage", None]
    options["drop_zero_advantage"] = False
    assert reasons(rewards, skip_non_positive_advantage=True, **options) == [
        None,
        *["non_positive_advantage"] * 2,
    ]
    assert reasons(rewards, minimal_advantage=0, **options) == [
        None,
        None,
        "below_minimal_advantage",
    ]
    assert reasons(rewards, minimal_advantage=1, **options) == [
        None,
        *["below_minimal_advantage"] * 2,
    ]


@pytest.mark.parametrize(
    ("right", "kept"), [(1, {1: 1, 0: 2}), (7, {1: 3, 0: 1}), (4, {1: 4, 0: 4})]
)
def test_balancing_keeps_the_worked_counts_and_the_whole_groups_baseline(right, kept):
    rewards = [1] * right + [0] * (8 - right)
    records = judged(rewards, balance_sample=True)
    assert Counter(record.reward for record in records if not record.left_out) == kept
    assert [record.advantage for record in records] == advantages(rewards)


def test_random_choices_follow_the_seed():
    def kept(seed):
        return tuple(reasons([1] + [0] * 7, balance_sample=True, seed=seed))

    assert kept(1) == kept(1)
    assert len({kept(seed) for seed in range(10)}) > 3


def test_limit_endings_are_thinned_before_balancing():
    found = reasons(
        [1, 0, 0, 0, 0],
        [trajectory(), *[CUT] * 4],
        reserve_context_error_count=3,
        balance_sample=True,
    )
    assert Counter(found) == {None: 3, "limit_reached": 1, "balanced": 1}


def test_a_row_over_max_tokens_is_left_out_but_stays_in_the_baseline():
    records = judged(
        [1, 0], [trajectory(reply=[7] * 9), trajectory()], max_tokens=10, advantage_estimator="mean"
    )
    assert [(r.advantage, r.left_out) for r in records] == [(0.5, "too_long"), (-0.5, None)]


def test_a_faulty_turn_is_never_encouraged_and_stays_as_context():
    states = ["completed", "formaterror", "failed", "toolfailed"]
    spans = tuple(
        Span(2 + 2 * i, 0, np.zeros(1, np.float32), state) for i, state in enumerate(states)
    )
    turns = trajectory(rows=(Row(np.arange(12, dtype=np.int32), spans),))
    settings = ObjectiveSettings(advantage_estimator="mean")

    good, bad = examples_of(
        assign_advantages(group([1, 0], [turns] * 2), settings, 0, None), settings, {0: 0}
    )

    assert (good.positions.tolist(), good.advantages.tolist()) == ([2, 8], [0.5, 0.5])
    assert (bad.positions.tolist(), bad.advantages.tolist()) == ([2, 4, 8], [-0.5] * 3)
    assert good.tokens.tolist() == list(range(9))


def test_a_rollout_that_forks_into_three_rows_counts_once_in_the_baseline():
    forked = trajectory(rows=trajectory().rows * 3)
    settings = ObjectiveSettings(advantage_estimator="mean")
    found = examples_of(
        assign_advantages(group([1, 0], [forked, trajectory()]), settings, 0, None),
        settings,
        {0: 0},
    )
    assert [example.advantages[0] for example in found] == [0.5, 0.5, 0.5, -0.5]


def test_imitation_keeps_everything_unless_a_filter_is_asked_for():
    assert reasons([0, 0, 1], loss="CrossEntropy") == [None] * 3
    filtered = reasons([0, 1], loss="CrossEntropy", skip_non_positive_advantage=True)
    assert filtered == ["non_positive_advantage", None]


def test_pairs_are_ranked_with_ties_to_the_policy_and_a_penalty_for_no_eos():
    reference = trajectory(origin="reference")
    assert advantages([0.5, 0.5], [reference, trajectory()], loss="XPO") == [-1, 1]
    assert advantages([1.0, 0.5], [CUT, reference], loss="XPO") == [1, -1]
    assert advantages([1.0, 0.5], [CUT, reference], loss="XPO", missing_eos_penalty=1) == [-1, 1]
    assert (
        reasons([1, 1], [CUT, reference], loss="DPO", drop_zero_advantage=True)
        == ["zero_advantage"] * 2
    )
    assert reasons([1, None], [CUT, reference], loss="DPO") == ["too_few_scores", "no_score"]


def test_resampling_is_bounded():
    assert rollouts_to_resample(group([1, 0]), 2) == 0
    assert rollouts_to_resample(group([1, None]), 2) == 1
    assert rollouts_to_resample(group([None] * 5), 2) == 1
    assert rollouts_to_resample(group([None] * 6), 2) == 0


def test_judging_again_forgets_the_earlier_verdict():
    first = assign_advantages(group([1, 1]), ObjectiveSettings(), 0, None)
    rescored = replace(first, records=[first.records[0], replace(first.records[1], reward=0)])
    assert [
        r.left_out for r in assign_advantages(rescored, ObjectiveSettings(), 0, None).records
    ] == [None] * 2


def test_a_users_advantage_function(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def rank(rewards): return rewards.argsort().argsort() - 1\ndef bad(rewards): return [1]\n"
    )
    assert advantages([5, 1, 3], advantage_estimator=f"{tmp_path}/mine.py:rank") == [1, -1, 0]
    with pytest.raises(RunError, match="for each reward"):
        judged([1, 0], advantage_estimator=f"{tmp_path}/mine.py:bad")


@pytest.mark.parametrize(
    ("name", "second"), [("linear", 0.7525), ("cosine", 0.855018), ("exponential", 0.316228)]
)
def test_the_schedules_worked_values(name, second):
    schedule = Schedule(schedule=name, max=1, min=0.01)
    assert [schedule.at(step, 5) for step in (0, 1, 4, 9)] == pytest.approx(
        [1, second, 0.01, 0.01], abs=1e-6
    )
    assert schedule.at(0, 1) == 0.01
    assert Schedule(schedule=name, max=1, min=0.01, steps=5).at(1, 999) == pytest.approx(
        second, abs=1e-6
    )
    assert Schedule(schedule=name, max=0, min=0).at(1, 5) == 0
    assert 0 < Schedule(schedule=name, max=1, min=0).at(3, 5) < 1


def test_a_list_is_read_by_epoch_and_its_last_entry_stays():
    assert [value_at([0.1, 0.2], 7, 9, epoch) for epoch in range(3)] == [0.1, 0.2, 0.2]


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_learning_rates_decay_as_transformers_do(name):
    import torch
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    [theirs] = get_scheduler(name, optimizer, num_warmup_steps=2, num_training_steps=10).lr_lambdas
    ours = LearnerSettings(learning_rate=1, lr_scheduler_type=name, warmup_steps=2, max_steps=10)
    assert [learning_rate(ours, step) for step in range(10)] == pytest.approx(
        [0.5, 1, *map(theirs, range(2, 10))]
    )

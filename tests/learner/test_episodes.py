"""Which turns of an episode are trained on, and how its rows count."""

from dataclasses import replace

import numpy as np
import pytest

from rollbook_core.types import Row, Span
from rollbook_learner.examples import count_long_turns, examples_of
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from tests.support.records import group, trajectory

STATES = ("completed", "toolfailed", "formaterror", "repeaterror", "failed")


def episode(states=STATES, **changes):
    """Turn n is the two tokens from position 4 n."""
    logprobs = np.zeros(2, np.float32)
    spans = [Span(4 * n, 0, logprobs, state, turn=n) for n, state in enumerate(states, 1)]
    row = Row(np.arange(spans[-1].stop, dtype=np.int32), tuple(spans))
    return trajectory(**{"rows": (row,), "ending": "answered"} | changes)


def trained(members, rewards, max_tokens=None, **objective):
    """Return each example's advantages by turn."""
    settings = ObjectiveSettings(**objective)
    scored = assign_advantages(group(rewards, members), settings, 0, max_tokens)
    return [
        dict(zip((each.positions // 4).tolist(), each.advantages.tolist(), strict=True))
        for each in examples_of(scored, settings, {0: 0}, max_tokens)
    ]


def test_mistakes_are_only_discouraged_and_cut_replies_are_context():
    found = trained([episode(), episode()], [1.0, 0.0], advantage_estimator="loo")
    assert found == [{1: 1, 2: 1}, {1: -1, 2: -1, 3: -1, 4: -1}]


@pytest.mark.parametrize(("loss", "second"), [("CrossEntropy", [1, 2]), ("DPO", [1, 2, 3, 4])])
def test_mistakes_are_neither_imitated_nor_preferred(loss, second):
    found = trained([episode(), episode(origin="reference")], [1.0, 0.0], loss=loss)
    assert [list(each) for each in found] == [[1, 2], second]


def test_a_pair_whose_winner_has_only_mistakes_is_left_out_whole():
    members = [episode(["formaterror"]), episode(origin="reference")]
    assert trained(members, [1.0, 0.0], loss="DPO") == []


def test_only_the_turns_beyond_max_tokens_are_skipped_and_they_are_counted():
    members = [episode(["completed"] * 3)] * 2
    assert [list(each) for each in trained(members, [1.0, 0.0], 13)] == [[1, 2]] * 2
    assert count_long_turns([group([1.0, 0.0], members)], 13) == 2


def test_an_episode_of_three_rows_counts_once_in_the_baseline():
    whole = episode(["completed"])
    forked = replace(whole, rows=whole.rows * 3)
    found = trained([forked, whole], [1.0, 0.0], advantage_estimator="mean")
    assert found == [{1: 0.5}] * 3 + [{1: -0.5}]


def test_only_some_episodes_that_met_a_limit_are_kept():
    endings = ("answered", "length_limit_error", "turns_limit_error", "repetition_error")
    members = [episode(["completed"], ending=ending) for ending in endings]
    assert len(trained(members, [1.0, 0.0, 0.0, 0.0], reserve_context_error_count=1)) == 3

"""How scores are chosen and added up."""

import pytest

from rollbook_core.errors import DataError
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import task_checker
from tests.rewarder.support import entries, rewards, scorer_of, task_of, verdicts


def test_the_reward_is_the_weighted_sum_and_metrics_are_only_logged():
    listed = ["last_number", {"name": "format", "weight": -0.25}, "reward_think_length"]
    with scorer_of(*listed) as scorer:
        [verdict] = verdicts(scorer, ["<think>abc</think><answer>4</answer>"], 4)
    assert verdict.reward == 0.75
    assert [score.value for score in verdict.scores] == [1, 1, 0.003]


def test_a_task_chooses_among_the_rewards():
    with scorer_of("iou", {"name": "last_number", "label": "number", "weight": 2}) as scorer:
        for name in ("number", "last_number"):
            assert scorer.check(task_of(4, score_funcs=[name]))
            [verdict] = verdicts(scorer, ["4"], 4, score_funcs=[name])
            assert verdict.reward == 2
            assert [(s.function, s.value, s.error) for s in verdict.scores] == [
                ("iou", None, None),
                ("number", 1, None),
            ]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"score_funcs": ["last_numbr"]}, "not in `rewards`.*Did you mean last_number"),
        ({"score_funcs": ["os:getcwd"]}, "not in `rewards`"),
        ({"score_funcs": 3}, "must be a list"),
        ({"score_funcs": ["mqa_answer_reward"]}, "no reward with a weight applies"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(columns, message):
    with pytest.raises(DataError, match=f"tasks.jsonl:8: .*{message}"):
        task_checker(entries("last_number", "mqa_answer_reward"))(task_of(4, **columns))


def test_a_failure_voids_the_reward_unless_it_is_only_logged():
    with scorer_of("format_reward", "iou") as scorer:
        assert rewards(scorer, ["<answer></answer>"], "not a span") == [None]
    with scorer_of("format_reward", {"name": "iou", "weight": 0}) as scorer:
        [verdict] = verdicts(scorer, ["<answer></answer>"], "not a span")
    assert verdict.reward == 1
    assert "[start, end]" in verdict.scores[1].error


def test_a_group_function_sees_completions_that_it_is_not_to_score():
    with scorer_of("diversity_reward_func") as scorer:
        [verdict] = scorer.score(
            Request(task_of(), ["a b c d", "a b x y", "a b c d"], to_score=[2])
        )
    assert verdict.reward == 0.25

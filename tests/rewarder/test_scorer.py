import pickle

import pytest
from pydantic import ValidationError

from rollbook_core.errors import ConfigError, DataError, ModelError
from rollbook_rewarder.judges.rewards import JUDGE_REWARDS
from rollbook_rewarder.reward import Request
from rollbook_rewarder.rules import RULES
from rollbook_rewarder.scorer import task_checker
from rollbook_rewarder.settings import JUDGES, METRICS, RewarderSettings
from tests.rewarder.support import entries, rewards, scorer_of, task_of, verdicts

JUDGE = {"base_url": "http://127.0.0.1:1/v1", "model": "m"}  # never called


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


def test_a_group_function_sees_completions_that_are_not_wanted():
    with scorer_of("diversity_reward_func") as scorer:
        [verdict] = scorer.score(Request(task_of(), ["a b c d", "a b x y", "a b c d"], wanted=[2]))
    assert verdict.reward == 0.25


@pytest.mark.parametrize(
    ("listed", "settings", "message"),
    [
        (["last_numbr"], {}, "Did you mean last_number"),
        (["format", "format"], {}, "listed twice"),
        ([], {}, "at least one"),
        (["reward_think_length"], {}, "at least one"),
        (["llm"], {}, "needs a judge"),
        (["format"], {"judge": JUDGE}, "judge has no effect"),
        (["format"], {"processes": 4}, "processes has no effect"),
        (["math"], {"max_async_calls": 4}, "max_async_calls has no effect"),
        ([{"name": "llm", "judge_prompt_template": "{question}"}], {"judge": JUDGE}, "lacks"),
        ([{"name": "llm", "judge_prompt_template": "{pred}"}], {"judge": JUDGE}, "the fields are"),
        (["llm"], {"agent_config_path": "absent.yml"}, "No such file"),
        ([{"name": "reward_model", "model": "./absent"}], {}, "no such folder"),
    ],
)
def test_a_bad_list_is_refused_before_anything_starts(listed, settings, message):
    with pytest.raises((ConfigError, ModelError), match=message):
        task_checker(entries(*listed), RewarderSettings(**settings))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "format", "timeout": 3}, "timeout has no effect"),
        ({"name": "math", "options": {"a": 1}}, "options has no effect"),
        ({"name": "math", "judge": JUDGE}, "judge has no effect"),
        ({"name": "math", "model": "x"}, "model has no effect"),
        ({"name": "reward_model"}, "needs `model`"),
        ({"name": "llm", "judge": {"model": "m", "api_key": "hunter2"}}, "base_url"),
        ({"name": "llm", "judge": JUDGE | {"base_url": "127.0.0.1:1"}}, "must be a URL"),
        ({"name": "llm", "judge": JUDGE | {"base_url": "http://a:hunter2@127.0.0.1"}}, "api_key"),
    ],
)
def test_a_bad_entry_is_refused_without_quoting_secrets(entry, message):
    with pytest.raises(ValidationError, match=message) as caught:
        entries(entry)
    assert "hunter2" not in str(caught.value)


def test_secrets_reach_actors_but_not_the_stored_config():
    listed = entries(
        {"name": "llm", "judge": JUDGE | {"api_key": "hunter2"}},
        {"name": "mine.py:f", "secrets": {"key": "hunter2"}},
    )
    assert pickle.loads(pickle.dumps(listed)) == listed
    assert "hunter2" not in repr(listed) + str([each.model_dump(mode="json") for each in listed])


def test_the_settings_name_the_rewards_that_exist():
    assert set(JUDGES) == set(JUDGE_REWARDS)
    assert set(METRICS) < set(RULES)

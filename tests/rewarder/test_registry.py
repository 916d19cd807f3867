"""A config that no kind of reward could follow is refused."""

import pickle

import pytest
from pydantic import ValidationError

from rollbook_core.errors import ConfigError, ModelError
from rollbook_rewarder.scorer import task_checker
from rollbook_rewarder.settings import RewarderSettings
from tests.rewarder.support import entries

JUDGE = {"base_url": "http://127.0.0.1:1/v1", "model": "m"}  # never called


@pytest.mark.parametrize(
    ("listed", "settings", "message"),
    [
        (["last_numbr"], {}, "Did you mean last_number"),
        (["format", "format"], {}, "listed twice"),
        (["reward_think_length"], {}, "at least one"),
        (["llm"], {}, "needs a judge"),
        (["format"], {"judge": JUDGE}, "judge has no effect"),
        ([{"name": "llm", "judge": JUDGE}], {"judge": JUDGE}, "has no judge of its own"),
        (
            ["format"],
            {"processes": 4},
            "processes has no effect unless a reward is math, reasoning_gym or your",
        ),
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
        ({"name": "math", "model": "x"}, "model has no effect unless name is reward_model"),
        ({"name": "reward_model"}, "needs `model`"),
        ({"name": "llm", "judge": {"model": "m", "api_key": "hunter2"}}, "base_url"),
        ({"name": "llm", "judge": JUDGE | {"base_url": "127.0.0.1:1"}}, "must be a URL"),
        (
            {"name": "llm", "judge": JUDGE | {"base_url": "http://127.0.0.1/v\x001"}},
            "must be a URL",
        ),
        ({"name": "llm", "judge": JUDGE | {"base_url": "http://a:hunter2@127.0.0.1"}}, "api_key"),
    ],
)
def test_a_bad_entry_is_refused_without_quoting_secrets(entry, message):
    with pytest.raises(ValidationError, match=message) as caught:
        entries(entry)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("entry", "settings"),
    [
        ({"name": "math", "timeout": 3}, {"processes": 4}),
        ({"name": "llm", "judge_prompt_template": "{pred_answer}"}, {"judge": JUDGE}),
        ({"name": "pairwise", "judge": JUDGE}, {}),
    ],
)
def test_a_kind_accepts_the_options_that_it_reads(entry, settings):
    checker = task_checker(entries(entry), RewarderSettings(**settings))
    assert list(checker.versions) == [entry["name"]]


def test_secrets_reach_actors_but_not_the_stored_config():
    listed = entries(
        {"name": "llm", "judge": JUDGE | {"api_key": "hunter2"}},
        {"name": "mine.py:f", "secrets": {"key": "hunter2"}},
    )
    assert pickle.loads(pickle.dumps(listed)) == listed
    assert "hunter2" not in repr(listed) + str([each.model_dump(mode="json") for each in listed])

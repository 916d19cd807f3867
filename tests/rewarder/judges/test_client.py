"""Retries, fallbacks, the cache, and keys."""

import asyncio
import json
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from rollbook_core.errors import ConfigError
from rollbook_core.net.chat_api import client, model
from tests.rewarder.support import (
    prompt_field,
    rewards,
    scorer_of,
    verdicts,
)
from tests.support.chat_server import chat_reply


def ask(judge, name="llm", completion="dog", **settings):
    with scorer_of(name, judge=judge.settings(**settings)) as scorer:
        return verdicts(scorer, [completion], "cat")[0].scores[0]


@pytest.fixture
def pauses(monkeypatch):
    """The client's sleeps, which pass at once on a clock of its own."""
    slept = []

    async def sleep(seconds):
        slept.append(seconds)

    for module in (client, model):
        monkeypatch.setattr(module, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    monkeypatch.setattr(client, "random", SimpleNamespace(uniform=min))
    monkeypatch.setattr(model, "time", SimpleNamespace(monotonic=lambda: sum(slept), time=int))
    return slept


def test_a_grade_is_asked_for_in_one_greedy_message(judge):
    judge.says("<think>score: 0?</think>Score: 0.8")
    assert ask(judge, extra_body={"max_tokens": 9}).value == 0.8
    [body] = judge.requests
    assert (body["model"], body["temperature"], body["max_tokens"]) == ("a", 0, 9)
    assert [message["role"] for message in body["messages"]] == ["user"]
    assert [prompt_field(body, n) for n in ("Question", "Reference", "Candidate")] == [
        "Why?",
        "cat",
        "dog",
    ]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((429, {}, "slow down"), "HTTP 429: slow down"),
        ((503, {}, ""), "HTTP 503"),
        ("A fine answer.", "no single verdict in 'A fine answer.'"),
        ("score: NaN", "no single verdict"),
        ("score: 1\nscore: 0", "no single verdict"),
        ((200, {}, chat_reply("score: 0.", "length")), "cut short"),
        ((200, {}, chat_reply(None)), "no single verdict"),
        ((200, {}, '{"choices": []}'), "not a chat completion"),
        ((200, {}, chat_reply(1)), "not a chat completion"),
        ((200, {}, "{"), "not a chat completion"),
        ((200, {"Content-Type": "text/html"}, "<html>"), "not a chat completion"),
    ],
)
def test_a_bad_reply_is_retried_and_then_is_no_score(judge, reply, cause):
    judge.says(reply)
    score = ask(judge)
    assert score.value is None
    assert cause in score.error
    assert len(judge.requests) == 3


def test_a_reply_in_parts_is_read_without_its_thoughts(judge):
    parts = [{"type": "thinking", "thinking": "score: 0"}, {"type": "text", "text": "score: 1"}]
    judge.says((200, {}, chat_reply(parts)))
    assert ask(judge).value == 1


def test_a_silent_or_absent_judge_is_no_score(judge):
    released = threading.Event()
    judge.script = lambda _: released.wait(60) and "score: 1"
    assert "no reply in 0.05 s" in ask(judge, timeout=0.05).error
    released.set()
    judge.shutdown()
    judge.server_close()
    assert f"a at {judge.url}, attempt 3" in ask(judge).error


def test_delays_grow_and_retry_after_is_honoured(judge, pauses):
    date = {"Retry-After": formatdate(20, usegmt=True)}
    judge.says((500, {}, ""), (429, {"Retry-After": "7"}, ""), (503, date, ""), "score: 1")
    assert ask(judge, retry_delay=1, max_retries=4).value == 1
    assert pauses == [1, 2, 7 - 2, 4, 20 - 4]


@pytest.mark.parametrize(
    ("reply", "attempts"),
    [
        ("hmm", 3),
        ((401, {}, ""), 1),
        ((429, {"Retry-After": "86400"}, ""), 1),
        ((307, {"Location": "/elsewhere"}, ""), 1),
    ],
)
def test_the_next_model_takes_over(judge, reply, attempts):
    judge.script = lambda body: reply if body["model"] == "a" else "Correct"
    models = [{"base_url": judge.url, "model": name} for name in "ab"]
    with scorer_of("agentcpm", judge={"models": models, "max_retries": 3, "retry_delay": 0}) as s:
        assert rewards(s, ["Po"], "Po") == [1]
    assert [body["model"] for body in judge.requests] == ["a"] * attempts + ["b"]


def test_verdicts_are_remembered_and_failures_are_not(judge):
    judge.says("hmm", "score: 1")
    with scorer_of("llm", judge=judge.settings(max_retries=1, cache_size=1)) as scorer:
        assert rewards(scorer, ["dog"] * 5, "cat") == [None] * 5
        assert [rewards(scorer, [text], "cat") for text in ["dog", "dog", "ox", "dog"]] == [[1]] * 4
    assert [prompt_field(body, "Candidate") for body in judge.requests] == [
        "dog",
        "dog",
        "ox",
        "dog",
    ]


def test_requests_run_together_up_to_the_bound(judge):
    barrier, inside, crowds = threading.Barrier(3, timeout=30), [], []

    def script(body):
        inside.append(body)
        crowds.append(len(inside))
        barrier.wait()
        time.sleep(0.02)
        inside.remove(body)
        return "score: 1"

    judge.script = script
    with scorer_of("llm", judge=judge.settings(max_concurrency=3)) as scorer:
        assert rewards(scorer, list("abcdefghi"), "cat") == [1] * 9
    assert max(crowds) == 3


def test_only_the_configured_key_is_sent_and_it_is_never_quoted(judge, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: ambient\nAuthorization: ambient")
    judge.says((401, {}, "bad key hunter2"))
    ask(judge)
    assert ask(judge, api_key="hunter2").error.endswith("bad key ***")
    assert judge.headers[1]["Authorization"] == "Bearer hunter2"
    assert not any("ambient" in str(headers) for headers in judge.headers)


def refusal(message):
    return 400, {}, json.dumps({"error": {"message": message, "type": "invalid_request_error"}})


def test_a_reasoning_model_is_asked_as_it_wishes_without_using_up_attempts(judge):
    def reasoning_model(body):
        if "max_tokens" in body:
            return refusal("'max_tokens' is not supported here. Use 'max_completion_tokens'.")
        if "temperature" in body:
            return refusal("'temperature' does not support 0 with this model.")
        return f"score: {body['max_completion_tokens'] / 1000}"

    judge.script = reasoning_model
    settings = judge.settings(max_retries=1, extra_body={"max_tokens": 500})
    with scorer_of("llm", judge=settings) as scorer:
        assert [rewards(scorer, [text], "b") for text in "ac"] == [[0.5], [0.5]]
    assert len(judge.requests) == 4
    with scorer_of("llm", judge=judge.settings(extra_body={"temperature": 0.3})) as scorer:
        assert "does not support" in verdicts(scorer, ["a"], "b")[0].scores[0].error


def test_an_azure_address_keeps_its_api_version(judge):
    judge.says("score: 1")
    path = "/deployments/mine/chat/completions?api-version=2024-10-21"
    for given in (path, path.replace("/chat/completions", ""), path + "\n"):
        settings = judge.settings(base_url=judge.url + given, api_key="azure-key")
        with scorer_of("llm", judge=settings) as scorer:
            assert rewards(scorer, ["a"], "b") == [1]
    assert judge.paths == [f"/v1{path}"] * 3
    assert judge.headers[0]["api-key"] == "azure-key"


def test_an_agent_config_file_names_the_judge(judge, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "hunter2")
    path = tmp_path / "agents.yml"
    agent = {
        "models": [{"api_key": "${JUDGE_KEY}", "base_url": judge.url, "model": "m"}],
        "max_retries": 2,
        "judge_prompt_template": "{{ {question} {labeled_answer} {pred_answer} }}",
    }
    path.write_text(json.dumps({"scorer_agent": agent, "browse_agent": {"status": True}}))
    judge.says("not correct")
    with scorer_of("agentcpm", agent_config_path=str(path)) as scorer:
        assert rewards(scorer, ["Nile"], "Po") == [0]
    assert judge.prompts == ['{ "Why?" "Po" "Nile" }']
    assert judge.headers[0]["Authorization"] == "Bearer hunter2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scorer_agent:\n  api_key: hunter2: x", "not valid YAML at line 2"),
        ("browse_agent: {}", "no `scorer_agent`"),
        ("scorer_agent: {models: []}", "scorer_agent.models"),
        ("scorer_agent: {models: [{api_key: hunter2, model: m}]}", "models.0.base_url"),
        ("scorer_agent: {api_key: '${ABSENT_KEY}'}", "ABSENT_KEY}, which is not set"),
    ],
)
def test_a_bad_agent_config_is_refused_without_quoting_it(tmp_path, text, message):
    (tmp_path / "agents.yml").write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        scorer_of("agentcpm", agent_config_path=str(tmp_path / "agents.yml"))
    assert "hunter2" not in str(caught.value)

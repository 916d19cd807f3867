"""Scoring over HTTP."""

import json
import socket
import subprocess
import sys
import urllib.request

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from pydantic import SecretStr

from rollbook.cli import main
from rollbook_core.errors import ConfigError
from rollbook_rewarder.server import reward_app, reward_router
from tests.rewarder.support import (
    scorer_of,
)

BODY = {"completions": ["<answer>4</answer>", "5"], "answer": 4}


@pytest.fixture
def scorer():
    with scorer_of("last_number", {"name": "format_reward", "weight": 0.5}) as started:
        yield started


def client_of(scorer, **options):
    """A client that calls the app in this process, with no socket."""
    return TestClient(reward_app(scorer, **options), base_url="http://127.0.0.1:8100")


def totals(response):
    return [result["reward"] for result in response.json()["results"]]


def test_a_body_that_is_not_sent_as_json_is_explained(scorer):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    response = client_of(scorer).post("/score", content=b"{}", headers=form)
    assert (response.status_code, "application/json" in response.text) == (422, True)


def test_a_group_is_scored_with_all_rewards_or_some(scorer):
    client = client_of(scorer)
    assert totals(client.post("/score", json=BODY)) == [1.5, 0]
    assert totals(client.post("/score", json=BODY | {"rewards": ["format_reward"]})) == [0.5, 0]
    listed = client.get("/rewards").json()
    version = scorer.versions["format_reward"]
    assert listed[1] == {"function": "format_reward", "version": version, "weight": 0.5}


def test_the_router_mounts_in_another_app_and_reports_failures(plugin):
    app = FastAPI()
    with scorer_of(plugin("def f(completion): return int(completion)")) as scorer:
        app.include_router(reward_router(scorer), prefix="/v1")
        response = TestClient(app).post("/v1/score", json=BODY)
    assert totals(response) == [None, 5]
    assert response.json()["results"][0]["scores"][0]["error"].startswith("ValueError")


def test_a_request_cannot_name_code(scorer, plugin, tmp_path):
    name = plugin(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(completion): return 1")
    for extra in ({"rewards": [name]}, {"columns": {"score_funcs": [name]}}):
        response = client_of(scorer).post("/score", json=BODY | extra)
        assert (response.status_code, "not in `rewards`" in response.text) == (422, True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"completions": ["4"]}', "needs an `answer`"),
        ('{"completions": ["4"], "answer": "\\ud800"}', "needs an `answer`"),
        ('{"completions": [NaN], "answer": 4}', "completions.0"),
        ('{"completions": ["4"], "answer": 4, "anser": 4}', "anser"),
        ('{"completions": ["4"], "answer": 4, "completion_ids": [[], []]}', "one list for each"),
        ("{", "JSON"),
    ],
)
def test_a_bad_request_is_explained(scorer, content, message):
    headers = {"Content-Type": "application/json"}
    response = client_of(scorer).post("/score", content=content, headers=headers)
    assert (response.status_code, message in response.text) == (422, True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8100"}, 200),
        ({"Host": "[::1]:8100"}, 200),
        ({"Origin": "http://127.0.0.1:8100"}, 200),
        ({"Host": "127.0.0.1.page.invalid"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_other_web_pages_are_refused(scorer, headers, status):
    assert client_of(scorer).post("/score", json=BODY, headers=headers).status_code == status


def test_leaving_loopback_takes_a_token(scorer):
    with pytest.raises(ConfigError, match="ROLLBOOK_API_TOKEN"):
        reward_app(scorer, host="0.0.0.0")
    client = client_of(scorer, host="0.0.0.0", token=SecretStr("hunter2"))
    for sent, status in [("", 401), ("Bearer hunter", 401), ("Bearer hunter2", 200)]:
        headers = {"Authorization": sent, "Host": "rewards.invalid"}
        assert client.post("/score", json=BODY, headers=headers).status_code == status
    assert [client.get(path).status_code for path in ("/health", "/rewards")] == [200, 401]


def test_a_large_body_is_refused_whether_or_not_its_length_is_declared(scorer):
    client = client_of(scorer, max_body_bytes=100)
    for content in (b" " * 101, iter([b" " * 60] * 2)):
        assert client.post("/score", content=content).status_code == 413


def test_serve_rewards_answers_on_loopback():
    command = [
        sys.executable,
        "-m",
        "rollbook",
        "serve-rewards",
        "--reward=last_number",
        "--port=0",
    ]
    body = json.dumps({"completions": ["4"], "answer": 4}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            with direct.open(request, timeout=30) as response:
                assert json.load(response)["results"][0]["reward"] == 1
        finally:
            server.terminate()


def test_serve_rewards_explains_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve-rewards", "--reward=format", f"--port={taken.getsockname()[1]}"]) == 1
    assert "Cannot listen" in capsys.readouterr().err

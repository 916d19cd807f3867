"""Searching for the text that the viewer shows."""

from contextlib import ExitStack

from fastapi.testclient import TestClient

from rollbook.api.app import create_app
from tests.support.chats import chat_run


def test_a_search_reads_what_is_shown_and_says_where_it_matched(store):
    with ExitStack() as stack, TestClient(create_app(store), base_url="http://127.0.0.1") as client:
        chat_run(stack, store)

        def found(text):
            items = client.get("/v1/runs/chats/trajectories", params={"text": text}).json()["items"]
            scores = client.get("/v1/runs/chats/scores", params={"text": text}).json()["items"]
            assert [each["trajectory_id"] for each in scores] == [i["trajectory_id"] for i in items]
            matches = [item["rollout_match"] or item["prompt_match"] for item in items]
            assert all(len("".join(each["pieces"])) < 200 for each in matches)
            return sorted((each["place"], *each["pieces"][1::2]) for each in matches)

        assert found('"hello world"') == [("reply", '"Hello World"')] + 2 * [
            ("user", '"hello world"')
        ]
        assert found("\\boxed{}") == 4 * [("system", "\\boxed{}")]
        assert found("role") == found('"content"') == found("\\n") == found("\\\\") == []
        assert found("brief. say") == []  # two messages are not one text
        assert found("über") == 2 * [("assistant", "Über")]
        assert found("first second") == 2 * [("user", "first second")]
        assert found("paris") == 2 * [("assistant", "Paris")]
        assert found('[{"a"') == 2 * [("prompt", '[{"a"')]
        assert found("needle") == [("turn 1, tool result", "NEEDLE", "needle")]
        assert found("lookup") == [("turn 1, reply", "lookup")]
        assert found("door opens") == [("turn 1, environment", "door opens")]

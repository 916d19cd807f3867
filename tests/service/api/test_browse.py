import base64
import shutil
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from rollbook.api.app import create_app
from rollbook.api.segments import token_texts
from rollbook_storage.queries import search
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.showcase import NAME, SCRIPT, STEPS, Showcase

RUN = f"/v1/runs/{NAME}"
MINE = f"run = '{NAME}'"


def walk(client, path, **query):
    items, after = [], {}
    while True:
        page = client.get(path, params=query | after).raise_for_status().json()
        assert len(page["items"]) <= query.get("limit", 50)
        items += page["items"]
        if page["next"] is None:
            return items
        after = {"after": page["next"]}


@pytest.fixture(params=["at once", "out of time"])
def search_time(request, monkeypatch):
    monkeypatch.setattr(search, "FIRST_WINDOW", 5)
    monkeypatch.setattr(search, "SEARCH_SECONDS", 60 if request.param == "at once" else 0)


def test_every_filter_pages_through_what_plain_sql_finds(shown, client, search_time):
    cases = [
        ({}, "1 = 1"),
        ({"order": "oldest", "ending": "length"}, "ending = 'length'"),
        ({"min_reward": 0.25, "max_reward": 0.75}, "reward BETWEEN 0.25 AND 0.75"),
        ({"split": "eval"}, "split = 'eval'"),
        ({"split": "train", "policy_version": 4}, "split = 'train' AND policy_version = 4"),
        ({"eval_id": 2}, "eval_id = 2"),
        ({"task_id": 3}, "task_id = 3"),
        ({"group_id": 5}, "group_id = 5"),
        ({"status": "failed"}, "status = 'failed'"),
        ({"reason": "flat_group"}, "reason = 'flat_group'"),
        ({"step": 3}, "policy_step = 2 AND split = 'train'"),
        ({"text": "% OF_"}, "completion LIKE '%100%'"),
        ({"text": "HELD out 1"}, "task_id IN (SELECT task_id FROM tasks WHERE key = 'e1')"),
        ({"text": "zoom("}, "turns = 2"),
    ]
    for query, condition in cases:
        way = "ASC" if "order" in query else "DESC"
        expected = shown.query(
            f"SELECT trajectory_id, status, reward FROM trajectories WHERE {MINE} AND {condition} "
            f"ORDER BY group_id {way}, trajectory_id {way}"
        )
        found = walk(client, f"{RUN}/trajectories", limit=7, **query)
        assert expected, query
        assert [(i["trajectory_id"], i["status"], i["reward"]) for i in found] == expected, query


def test_a_steps_rollouts_average_to_its_reward(client):
    for step in walk(client, f"{RUN}/steps", min_step=2, max_step=4):
        rewards = [
            each["reward"] for each in walk(client, f"{RUN}/trajectories", step=step["step"])
        ]
        scored = [reward for reward in rewards if reward is not None]
        assert step["reward"] == pytest.approx(sum(scored) / len(scored))


def test_scores_are_paged_even_within_a_trajectory(shown, client, search_time):
    for query, condition in [
        ({}, "1 = 1"),
        ({"failed": True}, "error IS NOT NULL"),
        ({"function": "judge", "failed": False}, "function = 'judge' AND error IS NULL"),
    ]:
        found = walk(client, f"{RUN}/scores", limit=13, **query)
        columns = "trajectory_id", "function", "value", "error"
        expected = shown.query(
            f"SELECT {', '.join(columns)} FROM scores WHERE {MINE} AND {condition}"
        )
        assert sorted(tuple(map(each.get, columns)) for each in found) == sorted(expected)


@pytest.mark.parametrize(
    ("path", "view", "key"),
    [
        ("steps", "steps", "step"),
        ("evals", "evals", "eval_id"),
        ("versions", "policy_versions", "policy_version"),
    ],
)
def test_a_runs_history_is_that_of_the_views(shown, client, path, view, key):
    found = walk(client, f"{RUN}/{path}", limit=1 if path == "evals" else 3, order="oldest")
    columns = [name for name in found[0] if name != "metrics"]
    expected = shown.query(f"SELECT {', '.join(columns)} FROM {view} WHERE {MINE} ORDER BY {key}")
    assert len(expected) > 1
    assert [tuple(map(each.get, columns)) for each in found] == expected


def test_steps_come_with_their_metrics(shown, client):
    [step] = walk(client, f"{RUN}/steps", min_step=1, max_step=1)
    stored = shown.query(f"SELECT name, value FROM metrics WHERE {MINE} AND step = 1")
    assert step["metrics"] == dict(stored) != {}


def test_runs_are_listed_and_described(client):
    assert [each["run"] for each in walk(client, "/v1/runs", limit=1)] == [
        "unstarted",
        "other",
        NAME,
    ]
    assert [each["run"] for each in walk(client, "/v1/runs", name="TELL")] == [NAME]
    assert [each["run"] for each in walk(client, "/v1/runs", status="created")] == ["unstarted"]
    run = client.get(RUN).json()
    assert (run["status"], run["step"], run["max_steps"]) == ("running", STEPS, 100)
    assert {each["role"] for each in run["workers"]} == {"driver", "sampler", "rewarder", "learner"}
    assert client.get("/v1/runs/unstarted").json()["model"] is None


def test_a_trajectory_has_its_turns_pictures_and_exact_tokens(shown, client):
    [listed] = walk(client, f"{RUN}/trajectories", ending="answered")
    assert listed["prompt"] == SCRIPT
    full = client.get(f"{RUN}/trajectories/{listed['trajectory_id']}").json()
    [row] = full["rows"]
    assert [(each["kind"], "".join(each["texts"] or ())) for each in row] == [
        ("context", "Look:"),
        ("picture", ""),
        ("sampled", "zoom(€)"),
        ("context", " result "),
        ("sampled", "hello 🙂"),
    ]
    assert row[2]["ids"] == shown.ids("zoom(€)")
    assert (set(row[2]["logprobs"]), set(row[4]["logprobs"])) == ({-0.5}, {None})
    assert [[call["failure"] for call in turn["calls"]] for turn in full["episode"]] == [
        ["toolfailed"],
        [],
    ]
    assert full["task"]["columns"] == {SCRIPT: [None, "\ufffd\ufffd"]}
    picture = client.get(f"{RUN}/pictures/{full['pictures'][row[1]['picture']]['digest']}")
    assert (picture.headers["content-type"], picture.content) == ("image/png", shown.png.getvalue())

    group = client.get(f"{RUN}/groups/{full['group_id']}").json()
    assert [each["completion"] for each in group["trajectories"]] == [SCRIPT, "hello 🙂"]
    assert group["trajectories"][1]["scores"] == full["scores"] != []


def test_one_runs_records_are_not_found_under_another(shown, client):
    for path in ("trajectories/1", "groups/1", f"pictures/{shown.picture.digest}"):
        assert client.get(f"{RUN}/{path}").status_code == 200
        assert client.get(f"/v1/runs/other/{path}").status_code == 404


def test_bad_input_is_refused_or_finds_nothing(client):
    def cursor(text):
        return base64.urlsafe_b64encode(text.encode()).decode()

    cursors = ["é", "[]", "[true]", '["a"]', f"[{2**63}]", "[1,1,1,1,1]", "[" * 5000]
    refused = [{"after": cursor(each)} for each in cursors] + [{"after": "é"}, {"stepp": 1}]
    refused += [{"step": 2**31}, {"task_id": 2**63}, {"min_reward": "nan"}, {"limit": 0}]
    empty = [{"text": "\0"}, {"reason": "\0'"}, {"step": 2**31 - 1}, {"eval_id": 2**63 - 1}]
    empty += [{"after": cursor(f"[{2**63 - 1}]"), "order": "oldest"}, {"min_reward": 1e308}]
    for path in (f"{RUN}/trajectories", f"{RUN}/scores"):
        assert {client.get(path, params=query).status_code for query in refused} == {422}
        assert [walk(client, path, **query) for query in empty] == [[]] * len(empty)
    odd = {"after": cursor('[1, 1, "\\ud800\\u0000", ""]')}
    assert client.get(f"{RUN}/scores", params=odd).status_code == 200
    assert client.get(f"{RUN}/trajectories/{2**63 - 1}").status_code == 404
    assert client.get(f"{RUN}/groups/{2**63}").status_code == 422
    assert client.get("/v1/runs/%00/steps").status_code == 404
    assert client.get(f"{RUN}/pictures/..%2Fweights").status_code == 404


def test_without_the_runs_own_tokenizer_tokens_are_ids(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with Store(StoreSettings(), tmp_path, create=True) as store, ExitStack() as stack:
        Showcase(stack, store, model)
        client = TestClient(create_app(store), base_url="http://127.0.0.1")
        file = model / "tokenizer.json"
        for damage in (
            lambda: file.write_text(file.read_text().replace("<300>", "<x>")),
            file.unlink,
        ):
            damage()
            full = client.get(f"{RUN}/trajectories/1").json()
            assert "tokenizer.json" in full["note"]
            assert [(bool(each["ids"]), each["texts"]) for each in full["rows"][0]] == [
                (True, None)
            ] * 2


@given(text=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd")))
def test_tokens_texts_add_up_to_the_text(tiny_model, text):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    ids = tokenizer.encode(text).ids
    texts = token_texts(tokenizer, ids)
    assert (len(texts), "".join(texts)) == (len(ids), text)


def test_a_rollouts_mask_is_served_line_by_line(app_with_mask):
    with TestClient(app_with_mask, base_url="http://127.0.0.1") as client:
        mask = client.get("/v1/runs/run/trajectories/1").json()["pruning"]
    [grid] = mask["grids"]
    assert mask["source"] == "predictor"
    assert (grid["columns"], grid["rows"], grid["kept"]) == (4, 2, [3, 4])

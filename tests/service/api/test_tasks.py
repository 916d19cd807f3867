import json
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient
from pydantic import SecretStr

import rollbook
from rollbook.api.app import create_app
from rollbook.api.bodies import Limits
from rollbook.cli import main
from rollbook.config import load_config
from rollbook_core.errors import ConfigError, StoreError
from rollbook_core.net.guard import Tokens
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.records import query
from tests.support.service import describe, serving

TASKS, GOOD = "/v1/runs/run/tasks", {"prompt": "1 + 1?", "answer": 2}
ASKED = {"role": "user", "content": "?"}


def chat_with_call(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [ASKED, {"role": "assistant", "tool_calls": [call]}, ASKED]


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    """A store whose runs no test adds a task to."""
    with Store(StoreSettings(), tmp_path_factory.mktemp("api"), create=True) as store:
        describe(store.ensure_run("run"), family="qwen2_5_vl")
        describe(store.ensure_run("blind"))
        store.ensure_run("starting")
        yield store
        assert query(store, "SELECT * FROM tasks") == []


def web_of(store, **options):
    return TestClient(create_app(store, **options), base_url="http://127.0.0.1:8000")


@pytest.fixture(scope="module")
def web(embedded):
    return web_of(embedded, limits=Limits(body_bytes=5_000_000, queued_tasks=2))


def test_the_client_adds_pages_and_cancels_tasks_and_steers_the_run(store):
    describe(store.ensure_run("a b+c"))
    chat = [{"role": "user", "content": "nul \0 and ' \"\t\\N\n"}]
    with serving(store) as url, rollbook.Client(url, "a b+c") as client:
        sent = {"key": "k", "columns": {"deep": {"a": [1]}}, "priority": -3, "idempotency_key": "i"}
        first, again = (client.add_task(chat, 7, **sent) for _ in range(2))
        assert (first.created, again.created, again.task_id) == (True, False, first.task_id)
        more = client.add_tasks(
            (rollbook.NewTask(prompt=f"q{n}\t\\", answer=n) for n in range(7)), batch=3
        )
        task = client.task(first.task_id)
        assert (task.prompt, task.answer, task.status) == (chat, 7, "pending")
        assert task.model_dump(include=set(sent)) == sent
        assert client.cancel_task(more[1].task_id).reason == "cancelled"
        pending = client.tasks(status="pending", source="api", limit=2, order="newest")
        assert [each.prompt for each in pending] == [
            *(f"q{n}\t\\" for n in (6, 5, 4, 3, 2, 0)),
            chat,
        ]
        assert [client.pause(), client.resume(), client.stop("why")] == [
            "paused",
            "running",
            "stopping",
        ]
        assert client.info().reason == "why"
        for status, call in [(409, client.pause), (404, lambda: client.task(999))]:
            with pytest.raises(rollbook.ApiError) as refusal:
                call()
            assert refusal.value.status == status


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": ["/etc/hostname"]}, "tasks.1.images.0: String should match"),
        ({"videos": ["http://127.0.0.1:9/a.mp4"]}, "tasks.1.videos.0: String should match"),
        ({"images": ["data:image/png;base64,AAAA"]}, "tasks.1: the image cannot be read"),
        ({"columns": {"image_paths": ["a.png"]}}, "`image_paths` is Rollbook's own"),
        ({"columns": {"video_cache": "frames"}}, "`video_cache` is Rollbook's own"),
        ({"columns": {"shown_media": []}}, "`shown_media` is Rollbook's own"),
        ({"columns": {"score_funcs": ["mine.py:f"]}}, "'mine.py:f', which is no reward of the run"),
        ({"columns": {"score_funcs": []}}, "no reward with a weight applies"),
        (
            {"prompt": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]},
            "a message holds media",
        ),
        ({"prompt": [{"role": "wizard", "content": "?"}]}, "no known role"),
        ({"prompt": chat_with_call("[" * 2000)}, "`arguments` as an object: nested at most 64"),
        ({"answer": "none"}, "tasks.1: last_number"),
        ({"columns": {"x": float("nan")}}, "NaN"),
        ({"prompt": "x" * 4_000_001}, "over 4,000,000 characters"),
        ({"columns": {"x": json.loads("[" * 70 + "]" * 70)}}, "nested more than 64 deep"),
        ({"reward": "mine.py:f"}, "tasks.1.reward: Extra inputs"),
    ],
)
def test_a_bad_task_is_named_and_its_batch_refused(web, change, message):
    body = json.dumps({"tasks": [GOOD, GOOD | change]})
    answer = web.post(f"{TASKS}/bulk", content=body, headers={"content-type": "application/json"})
    assert answer.status_code == 422
    assert message in answer.json()["detail"]


@pytest.mark.parametrize("store_settings", [StoreSettings()])
def test_a_task_that_would_stop_the_run_is_refused(store):
    judge = "rewarder.judge={base_url: 'http://127.0.0.1:9/v1', model: m}"
    describe(store.ensure_run("math"), "rewards=[math]")
    describe(store.ensure_run("judged"), "rewards=[llm]", judge)
    pruned = store.ensure_run("pruned")
    config = describe(pruned, "rewards=[format]").for_the_record()
    config["model"]["glimpse"], config["objective"]["le_weight"] = {}, 1
    with pruned.write() as db:
        pruned.update(db, config=config)
    web = web_of(store)
    for run, change, message in [
        ("math", {"answer": None}, "math needs an `answer`"),
        ("judged", {"answer": {}}, "llm needs an `answer`"),
        ("pruned", {"columns": {"bboxes": 3}}, "`bboxes` is not a list"),
        ("pruned", {"answer": None}, "le_weight needs an `answer`"),
    ]:
        good = GOOD | {"prompt": chat_with_call('{"a": [1]}')}
        assert web.post(f"/v1/runs/{run}/tasks", json=good).status_code == 201
        refusal = web.post(f"/v1/runs/{run}/tasks", json=good | change)
        assert (refusal.status_code, message in refusal.json()["detail"]) == (422, True)


def test_the_body_of_a_request_that_needs_no_token_is_not_read(embedded):
    def body():
        pytest.fail("it was read")
        yield b""

    web = web_of(embedded, tokens=Tokens(SecretStr("writer")))
    assert web.request("GET", "/health", content=body()).status_code == 200


def test_each_limit_and_state_has_its_status(web):
    def post(path, body):
        answer = web.post(path, json=body)
        return answer.status_code, answer.json()["detail"]

    assert post(TASKS, {"prompt": "x" * 5_000_000})[0] == 413
    assert web.post(TASKS, content=iter([b" " * 3_000_000] * 2)).status_code == 413
    assert post(f"{TASKS}/bulk", {"tasks": [GOOD] * 10_001})[0] == 422
    # Brackets in text are no nesting, so this gets as far as the queue.
    assert post(f"{TASKS}/bulk", {"tasks": [GOOD | {"prompt": '\\"[' * 99}] * 3})[0] == 429
    assert post("/v1/runs/rum/tasks", GOOD) == (404, "There is no run named 'rum'.")
    assert post("/v1/runs/starting/tasks", GOOD)[0] == 409
    assert (
        "cannot be shown" in post("/v1/runs/blind/tasks", GOOD | {"images": ["data:;base64,"]})[1]
    )
    assert "outside_agents is false" in post("/v1/runs/run/episodes", {})[1]


def test_pages_of_other_sites_cannot_drive_a_service_on_loopback(web):
    def resume(**headers):
        return web.post("/v1/runs/run/resume", headers=headers).status_code

    assert resume() == resume(origin="http://127.0.0.1:8000") == resume(host="localhost:1") == 200
    assert resume(origin="http://127.0.0.1:9") == resume(origin="null") == 403
    assert resume(host="site.example", origin="http://site.example") == 403


def test_every_route_that_tells_of_a_run_needs_a_token_and_writes_need_the_write_token(embedded):
    web = web_of(embedded, host="0.0.0.0", tokens=Tokens(SecretStr("writer"), SecretStr("reader")))

    def status(method, path, token):
        return web.request(method, path, headers={"authorization": f"Bearer {token}"}).status_code

    paths = web.get("/openapi.json").json()["paths"]
    assert {path for path in paths if not path.startswith(("/v1/", "/metrics"))} == {
        "/health",
        "/ready",
    }
    assert web.get("/health").status_code == web.get("/ready").status_code == 200
    for path in {*paths, "/metrics"} - {"/health", "/ready"}:
        for method in paths.get(path, ["get"]):
            assert status(method, path, "") == status(method, path, "writer2") == 401
            assert (status(method, path, "reader") == 403) == (method != "get")
            assert status(method, path, "writer") not in (401, 403)


def test_without_a_token_it_will_not_listen_beyond_loopback(embedded, capsys, monkeypatch):
    for name in ("ROLLBOOK_API_TOKEN", "ROLLBOOK_READ_TOKEN"):
        monkeypatch.setenv(name, " ")
    assert main(["serve", "--dir", str(embedded.run_dir), "--host", "0.0.0.0"]) == 1
    assert "set ROLLBOOK_API_TOKEN" in capsys.readouterr().err


def test_a_database_that_is_away_makes_it_unready_but_not_unhealthy(web, embedded, monkeypatch):
    def away():
        raise StoreError("Cannot use the database at a private address")

    monkeypatch.setattr(embedded.database, "read", away)
    assert [web.get(path).status_code for path in ("/health", "/ready", TASKS)] == [200, 503, 503]
    assert "private" not in web.get("/ready").text


def test_the_client_loads_no_model_or_database_library():
    code = "import sys; from rollbook import Client; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    )
    assert {"torch", "transformers", "ray", "sqlalchemy"}.isdisjoint(loaded.stdout.split())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=null"], "data.train is required"),
        (["data.train=null", "data.wait_for_tasks=true", "data.epochs=2"], "epochs has no effect"),
        (["sampler.episode_timeout=5"], "unless outside_agents is true"),
        (["sampler.outside_agents=true", "sampler.tools=[a.py:f]"], "bring their own tools"),
        (["sampler.outside_agents=true", "sampler.end_on_plain_reply=true"], "its own loop"),
    ],
)
def test_options_that_would_do_nothing_are_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config("quickstart", overrides)

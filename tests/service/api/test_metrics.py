"""The Prometheus metrics say what the SQL views say."""

from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from rollbook.api.app import create_app
from rollbook_storage.db import schema
from tests.support.records import query
from tests.support.showcase import Showcase

BY_SQL = {
    "sampled_tokens_total": "sum(completion_tokens) FROM trajectories",
    "trajectories_total": "count(*) FROM trajectories",
    "scores_total": "count(*) FROM scores",
    "score_errors_total": "count(error) FROM scores",
    "tool_calls_total": "count(*) FROM tool_calls",
    "tool_errors_total": "count(failure) FROM tool_calls",
    "trained_tokens_total": "sum(trained_tokens) FROM steps",
    "restarts_total": "count(*) FROM restarts",
    "workers": "count(*) FROM workers",
    "step": "max(step) FROM steps",
    "reward": "reward FROM steps ORDER BY step DESC LIMIT 1",
    "logprob_gap": "logprob_gap FROM steps ORDER BY step DESC LIMIT 1",
    "eval_reward": "reward FROM evals ORDER BY step DESC LIMIT 1",
}


def scrape(client):
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]
    return lambda name: sum(each.value for each in samples if each.name == f"rollbook_{name}")


def test_each_scrape_equals_plain_sql_as_the_run_goes_on(store, tiny_model):
    client = TestClient(create_app(store), base_url="http://127.0.0.1")
    with ExitStack() as stack:
        shown = Showcase(stack, store, tiny_model)
        held = []

        def restart():
            with shown.run.write() as db:
                db.execute(schema.restarts.insert().values(run_id=1, role="sampler", reason="?"))

        # An older group ends after a newer one, as a slow rollout does.
        for act in (
            lambda: held.extend(shown.claim()),
            lambda: shown.submit(held[1:]),
            shown.score,
            lambda: shown.submit(held[:1]),
            shown.step,
            restart,
        ):
            act()
            total = scrape(client)
            expected = {name: query(store, f"SELECT {sql}")[0][0] for name, sql in BY_SQL.items()}
            assert {name: total(name) for name in BY_SQL} == pytest.approx(expected)
        pending = "SELECT count(*) FROM tasks WHERE status = 'pending'"
        assert [(total("tasks_waiting"),)] == query(store, pending)
    with shown.run.write() as db:
        db.execute(schema.versions.update().values(created_at=1))
    assert scrape(client)("run_status") == 0

"""The manual's queries, and the role that may only read."""

import re
import secrets
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa

from rollbook_core.errors import ConfigError
from rollbook_storage.db.read_role import grant_reading
from rollbook_storage.store import Store
from tests.support.records import query
from tests.support.showcase import NAME, SCRIPT

MANUAL = (Path(__file__).parents[3] / "docs/reference/sql.md").read_text()
EXAMPLES = dict(re.findall(r"^([^\n]+):\n\n```sql\n(.+?)```", MANUAL, re.MULTILINE | re.DOTALL))


def example(shown, title):
    return shown.query(EXAMPLES[title].replace("'quickstart'", f"'{NAME}'"))


def test_every_example_finds_rows(shown):
    assert len(EXAMPLES) == MANUAL.count("```sql")
    assert [title for title in EXAMPLES if not example(shown, title)] == []


def test_the_examples_answer_their_questions(shown, client):
    rollouts = client.get(f"/v1/runs/{NAME}/trajectories?limit=1000&split=train").json()["items"]
    best = {}
    for each in rollouts:
        if each["reward"] is not None:
            best[each["task_id"]] = max(best.get(each["task_id"], 0), each["reward"])
    unsolved = example(shown, "Tasks that were never solved")
    assert {row[0] for row in unsolved} == {task for task, reward in best.items() if reward == 0}

    trained = {each["trajectory_id"] for each in rollouts if each["trained_step"] == 7}
    assert {row[0] for row in example(shown, "What step 7 trained on")} == trained

    # The showcase's scores follow from a trajectory's id.
    [(last,)] = shown.query(f"SELECT max(trajectory_id) FROM trajectories WHERE run = '{NAME}'")
    apart = {i for i in range(1, last + 1) if i % 7 != 4 and abs(i % 2 - i % 5 / 4) > 0.5}
    assert {row[0] for row in example(shown, "Where two rewards disagree")} == apart
    assert example(shown, "Which tools fail, and how slow they are") == [(SCRIPT, 1, 1, 0.25)]


@pytest.mark.parametrize("shown", ["servers"], indirect=True)
def test_the_reading_role_sees_every_view_and_no_table(shown):
    store, role, password = shown.store, f"reader_{secrets.token_hex(4)}", "it's-100%-\\-odd"
    with store.database.write() as db:
        ours, tables = sa.inspect(db).get_view_names(), sa.inspect(db).get_table_names()
        db.execute(sa.text("CREATE VIEW salaries AS SELECT 1 AS secret"))
    grant_reading(store.database, role, "an earlier password")
    assert grant_reading(store.database, role, password) == sorted(ours)

    url = store.database.url.set(username=role, password=password).render_as_string(False)
    with Store(store.settings.model_copy(update={"database_url": url}), store.run_dir) as limited:
        for view in ours:
            count = f"SELECT count(*) FROM {view}"
            assert query(limited, count) == query(store, count)
    private = [f"SELECT * FROM {name}" for name in {*tables, "salaries"} - {"rb_schema"}]
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("SET default_transaction_read_only = off")
        for statement in (*private, "DELETE FROM rb_schema", "DROP VIEW runs"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement)

    for name, message in ((store.database.url.username, "private tables"), ('a"b', "a-z")):
        with pytest.raises(ConfigError, match=message):
            grant_reading(store.database, name, password)

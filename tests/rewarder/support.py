"""Short ways to score, to fill a store with sampled groups, and to run rewarders on it."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import sqlalchemy as sa

from rollbook_core.types import Row, Sampling, Span, Task, Trajectory
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_rewarder.worker import Rewarder
from rollbook_storage.db import schema
from rollbook_storage.queues.groups import insert_trajectories
from rollbook_storage.queues.tasks import TaskOrder, add_dataset

CHAT = [{"role": "user", "content": "Why?"}]
SETTINGS = RewarderSettings()
# For a test whose queries another already runs on Postgres.
embedded_only = pytest.mark.parametrize("store_settings", ["embedded"], indirect=True)


def entries(*rewards):
    return [RewardSettings.model_validate(reward) for reward in rewards]


def scorer_of(*rewards, **settings):
    return Scorer(entries(*rewards), RewarderSettings(**settings))


def task_of(answer=None, prompt="Why?", **columns):
    return Task("7", prompt, answer, columns, where="tasks.jsonl:8")


def verdicts(scorer, completions, answer=None, prompt="Why?", **columns):
    return scorer.score(Request(task_of(answer, prompt, **columns), completions))


def rewards(scorer, completions, answer=None, prompt="Why?", **columns):
    return [each.reward for each in verdicts(scorer, completions, answer, prompt, **columns)]


def outcomes(scorer, completions, *arguments, **columns):
    found = verdicts(scorer, completions, *arguments, **columns)
    return [verdict.scores[0].message or verdict.reward for verdict in found]


def prompt_field(body, name):
    """Return a field of the prompt in a request that a judge received."""
    return json.loads(re.search(f"^{name}: (.*)$", body["messages"][0]["content"], re.M)[1])


def value(name, completion, answer=None, **columns):
    with scorer_of({"name": name, "weight": 1}) as scorer:
        [verdict] = verdicts(scorer, [completion], answer, **columns)
    assert verdict.scores[0].error is None
    return verdict.reward


def until(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def trajectory(completion, seed=0):
    row = Row(np.array([5, 6, 7, 8], np.int32), (Span(2, 0, np.zeros(2, np.float32)),))
    return Trajectory((row,), completion, "stop", Sampling(8), seed)


def sampled_run(store, content):
    """Return a running run with a sampled group for each (task, completions)."""
    run = store.ensure_run("test")
    add_dataset(run, "train", "tasks", "digest", [task for task, _ in content], TaskOrder(None))
    with run.change() as db:
        run.update(db, status="running")
        task_ids = db.scalars(sa.select(schema.tasks.c.id).order_by(schema.tasks.c.position)).all()
        for task_id, (_, completions) in zip(task_ids, content, strict=True):
            new = schema.groups.insert().values(
                run_id=run.id, task_id=task_id, epoch=0, status="sampled", policy_step=0
            )
            group_id = db.scalar(new.returning(schema.groups.c.id))
            members = [trajectory(each) if isinstance(each, str) else each for each in completions]
            insert_trajectories(db, {group_id: members})
    return run


def sql(run, query):
    with run.change() as db:
        result = db.execute(sa.text(query))
        return [tuple(row) for row in result] if result.returns_rows else None


@contextmanager
def running_rewarders(run, *rewards, replicas=1, system_prompt=None, **settings):
    sql(run, "UPDATE rb_runs SET status = 'running'")
    with ThreadPoolExecutor(replicas) as threads:
        workers = [
            threads.submit(
                Rewarder(run, entries(*rewards), RewarderSettings(**settings), system_prompt).run
            )
            for _ in range(replicas)
        ]
        try:
            yield
        finally:
            sql(run, "UPDATE rb_runs SET status = 'stopped'")
    for worker in workers:
        worker.result()


def score_all(run, *rewards, **settings):
    with running_rewarders(run, *rewards, **settings):
        until(lambda: set(statuses(run)) == {"scored"})


def statuses(run):
    return column(run, "status FROM rb_groups ORDER BY id")


def column(run, query):
    return [row[0] for row in sql(run, f"SELECT {query}")]


def stored_rewards(run):
    return column(run, "reward FROM trajectories ORDER BY trajectory_id")

"""Short ways to score, and to fill a store with sampled groups."""

import time

import numpy as np
import sqlalchemy as sa

from rollbook_core.types import Row, Sampling, Span, Task, Trajectory
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_storage.db import schema
from rollbook_storage.queues.groups import insert_trajectories
from rollbook_storage.queues.tasks import TaskOrder, add_dataset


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

"""The rows of a sound run of any length, written in bulk rather than played."""

from collections import defaultdict

import sqlalchemy as sa

from rollbook_core.types import Task
from rollbook_storage import trajectory_format
from rollbook_storage.db import schema
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from tests.support.records import trajectory

TASKS, GROUPS_PER_STEP, GROUP_SIZE = 20, 4, 2


def long_run(store, steps, name="run"):
    """Few tasks and many epochs. Every step has a rolled-back group, and a gap that only a limit
    from the last step allows: those are the rows that the audit has to look furthest for."""
    run = store.ensure_run(name)
    content = [Task(str(i), f"task {i}", str(i)) for i in range(TASKS)]
    add_dataset(run, "train", "tasks.jsonl", "digest", content, TaskOrder(None))
    with run.write() as db:
        tasks = db.scalars(sa.select(schema.tasks.c.id).filter_by(run_id=run.id)).all()
        rows = _Rows(run.id << 32)
        for step in range(1, steps + 1):
            _add_step(rows, run.id, tasks, step, gap_limit=0.1 if step == steps else 0.001)
        for table in schema.metadata.sorted_tables:
            if rows.by_table[table]:
                db.execute(table.insert(), rows.by_table[table])
        drawn = schema.tasks.update().filter_by(run_id=run.id)
        db.execute(drawn.values(epoch=steps * GROUPS_PER_STEP // TASKS))
    return run


class _Rows:
    def __init__(self, first_id):
        self.by_table, self._first_id = defaultdict(list), first_id

    def add(self, table, **values):
        if "id" in table.c:
            values["id"] = self._first_id + len(self.by_table[table])
        self.by_table[table].append(values)
        return values.get("id")


def _add_step(rows, run_id, tasks, step, gap_limit):
    place = {"run_id": run_id, "version": step, "step": step}
    rows.add(schema.versions, **place, kind="lora", gap=0.01)
    step_id = rows.add(schema.steps, **place, trained_tokens=8, max_staleness=0, seconds=1)
    limits = {"max_staleness": 1, "max_trained_count": 1, "max_logprob_gap": gap_limit}
    for name, value in limits.items():
        rows.add(schema.metrics, step_id=step_id, name=f"limit/{name}", value=value)
    record = trajectory(version=step - 1)
    data = trajectory_format.encode(record)
    for slot in range(GROUPS_PER_STEP):
        epoch, task = divmod((step - 1) * GROUPS_PER_STEP + slot, TASKS)
        group = {"run_id": run_id, "task_id": tasks[task], "epoch": epoch}
        group["newest_version"] = step - 1
        if slot == 0:
            rows.add(
                schema.groups, **group, status="dropped", reason="rolled_back", trained_count=0
            )
        group_id = rows.add(schema.groups, **group, status="trained", reason=None, trained_count=1)
        rows.add(schema.uses, step_id=step_id, group_id=group_id)
        for seed in range(GROUP_SIZE):
            trajectory_id = rows.add(
                schema.trajectories,
                group_id=group_id,
                origin="policy",
                ending="stop",
                seed=seed,
                policy_version=step - 1,
                prompt_tokens=record.prompt_tokens,
                completion_tokens=record.completion_tokens,
                completion="text",
                turns=1,
                reward=seed,
                advantage=seed - 0.5,
            )
            rows.add(schema.payloads, trajectory_id=trajectory_id, data=data)
            score = {"function": "f", "version": "1", "value": seed}
            rows.add(schema.scores, trajectory_id=trajectory_id, **score)

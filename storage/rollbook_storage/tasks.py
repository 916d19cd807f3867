"""Tasks. The table is also the queue: each task holds its place in the next epoch's order."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.records import Split, Task, derive_seed
from rollbook_storage.columns import storable
from rollbook_storage.schema import datasets, groups, tasks
from rollbook_storage.store import Run

_ROWS_PER_INSERT = 2000
TASK_COLUMNS = (tasks.c.key, tasks.c.prompt, tasks.c.answer, tasks.c.exact)


@dataclass(frozen=True)
class TaskOrder:
    """The order of training tasks: shuffled anew each epoch by `seed`, or as given if None."""

    seed: int | None
    epochs: int | None = None

    def turn(self, position: int, epoch: int) -> int:
        return position if self.seed is None else derive_seed(self.seed, epoch, position)


def add_dataset(
    run: Run, split: Split, source: str, digest: str, content: Iterable[Task], order: TaskOrder
) -> int:
    """Store tasks, all or none, unless the run has this content already. Return the set's id."""
    key = {"run_id": run.id, "split": split, "digest": digest}
    with run.change() as db:
        if known := db.scalar(sa.select(datasets.c.id).filter_by(**key)):
            return int(known)
        new = datasets.insert().values(**key, source=source).returning(datasets.c.id)
        dataset_id: int = db.execute(new).scalar_one()
        rows = (
            task_row(task, position, order) | {"run_id": run.id, "dataset_id": dataset_id}
            for position, task in enumerate(content)
        )
        while chunk := list(islice(rows, _ROWS_PER_INSERT)):
            db.execute(tasks.insert(), chunk)
    return dataset_id


def draw_tasks(db: Connection, run: Run, order: TaskOrder, count: int) -> None:
    """Queue a group for each of the next `count` training tasks. The run must be locked."""
    while count > 0 and (rows := db.execute(_next_tasks(run, order).limit(count)).all()):
        # Only one epoch's tasks at a time: the next epoch's order includes these again.
        rows = [row for row in rows if row.epoch == rows[0].epoch]
        queued = [{"task_id": row.id, "epoch": row.epoch} for row in rows]
        db.execute(groups.insert().values(run_id=run.id, status="queued"), queued)
        db.execute(
            tasks.update().where(tasks.c.id == sa.bindparam("task")),
            [
                {"task": r.id, "epoch": r.epoch + 1, "turn": order.turn(r.position, r.epoch + 1)}
                for r in rows
            ],
        )
        count -= len(rows)


def has_tasks_left(db: Connection, run: Run, order: TaskOrder) -> bool:
    return db.execute(_next_tasks(run, order).limit(1)).first() is not None


def task_row(task: Task, position: int, order: TaskOrder) -> dict[str, Any]:
    fields = {"key": task.key, "prompt": task.prompt, "answer": task.answer}
    texts = {name: _as_text(value) for name, value in fields.items()}
    exact = {name: value for name, value in fields.items() if texts[name] != value}
    if task.columns:
        exact["columns"] = task.columns
    return texts | {"exact": exact or None, "position": position, "turn": order.turn(position, 0)}


def task_from(row: sa.Row[Any]) -> Task:
    """Return the task in a row that has the `TASK_COLUMNS`."""
    texts = {"key": row.key, "prompt": row.prompt, "answer": row.answer}
    return Task(**texts | (row.exact or {}))


def _next_tasks(run: Run, order: TaskOrder) -> sa.Select[Any]:
    training = sa.select(datasets.c.id).filter_by(run_id=run.id, split="train").scalar_subquery()
    query = sa.select(tasks.c.id, tasks.c.position, tasks.c.epoch).where(
        tasks.c.dataset_id == training, tasks.c.skip_reason.is_(None)
    )
    if order.epochs is not None:
        query = query.where(tasks.c.epoch < order.epochs)
    return query.order_by(tasks.c.epoch, tasks.c.turn)


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    return storable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))

"""Data sets, their tasks, and the order in which training draws them.

The table of tasks is also their queue. Each row holds the `epoch` in which it is drawn next and its
`turn`, a sort key within that epoch. Drawing takes the rows with the lowest pair, queues a group
for each, and moves them to the next epoch with a new turn. A turn is a hash of the seed, the epoch
and the task's position, so a resumed run keeps the same shuffle with no other state.

Posted tasks are a data set of their own. Each is drawn once, and its turn holds its priority.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import NotRequired, TypedDict

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.types import Split, Task, derive_seed
from rollbook_storage.db.bulk import batched, insert_rows, psycopg_connection, update_rows
from rollbook_storage.db.columns import DbRow, Json, JsonObject, storable
from rollbook_storage.db.schema import SET_ASIDE, datasets, groups, tasks
from rollbook_storage.store import Run

_ROWS_PER_INSERT = 2000
_CACHE_KIB = 128 * 1024
POSTED, CANCELLED = "posted", "cancelled"  # a set's split, and a task's reason to be skipped
TURNS_PER_PRIORITY = 1 << 40
TASK_COLUMNS = (tasks.c.key, tasks.c.prompt, tasks.c.answer, tasks.c.exact)


@dataclass(frozen=True)
class TaskOrder:
    """The order of training tasks: shuffled anew each epoch by `seed`, or as given if None."""

    seed: int | None
    epochs: int | None = None
    waits_for_tasks: bool = False  # to be posted, when there are none left
    skip_flat_after: int | None = None  # groups in a row with equal rewards

    def turn(self, position: int, epoch: int) -> int:
        return position if self.seed is None else derive_seed(self.seed, epoch, position)


class TaskRow(TypedDict):
    """A task as its table holds it."""

    position: int
    turn: int
    key: str | None
    prompt: str | None
    answer: str | None
    exact: JsonObject | None  # the fields that those three texts do not hold exactly
    source: str | None
    idempotency_key: NotRequired[str | None]
    digest: NotRequired[str | None]


def find_dataset(run: Run, split: str, digest: str) -> int | None:
    query = sa.select(datasets.c.id).filter_by(run_id=run.id, split=split, digest=digest)
    with run.read() as db:
        return db.scalar(query)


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
        rows = (task_row(task, position, order) for position, task in enumerate(content))
        with _large_cache(db):
            insert_tasks(db, run.id, dataset_id, rows)
        if db.dialect.name == "postgresql":
            # Until it has statistics, the planner sorts the whole set for every draw.
            db.exec_driver_sql(
                f"ANALYZE (SKIP_LOCKED) {tasks.name} (dataset_id, epoch, turn, skip_reason)"
            )
    return dataset_id


def draw_tasks(db: Connection, run: Run, order: TaskOrder, count: int) -> None:
    """Queue a group for each of the next `count` training tasks. The run must be locked."""
    count -= _draw_posted(db, run, count, before_files=True)
    count -= _draw_from_files(db, run, order, count)
    _draw_posted(db, run, count, before_files=False)  # those of a priority below 0


def has_tasks_left(db: Connection, run: Run, order: TaskOrder) -> bool:
    if order.waits_for_tasks or db.execute(_next_tasks(run.id, order.epochs), {"limit": 1}).first():
        return True
    return db.execute(_next_posted(run.id, before_files=False), {"limit": 1}).first() is not None


def posted_and_waiting(run: Run) -> sa.ColumnElement[bool]:
    return sa.and_(tasks.c.dataset_id == _dataset(run.id, POSTED), tasks.c.epoch == 0)


def epochs_drawn(db: Connection, run: Run) -> int:
    """Return how many times every usable training task has been drawn."""
    if row := db.execute(_next_tasks(run.id, None), {"limit": 1}).first():
        return int(row.epoch)
    last = sa.select(sa.func.max(tasks.c.epoch)).filter_by(dataset_id=_dataset(run.id, "train"))
    return max(0, int(db.scalar(last) or 0) - SET_ASIDE)


def task_row(task: Task, position: int, order: TaskOrder) -> TaskRow:
    fields = {"key": task.key, "prompt": task.prompt, "answer": task.answer}
    texts = {name: _as_text(value) for name, value in fields.items()}
    exact = {name: value for name, value in fields.items() if texts[name] != value}
    if task.columns:
        exact["columns"] = task.columns
    return {
        "position": position,
        "turn": order.turn(position, 0),
        "key": texts["key"],
        "prompt": texts["prompt"],
        "answer": texts["answer"],
        "exact": exact or None,
        "source": storable(task.source) or None,
    }


def task_from(row: DbRow) -> Task:
    """Return the task in a row that has the `TASK_COLUMNS`."""
    texts = {"key": row.key, "prompt": row.prompt, "answer": row.answer}
    return Task(**texts | (row.exact or {}))


def insert_tasks(
    db: Connection, run_id: int, dataset_id: int, rows: Iterable[TaskRow], *more_columns: str
) -> None:
    """Insert through the driver: SQLAlchemy's work on each value would double the time."""
    plain = ("position", "turn", "key", "prompt", "answer", "source", *more_columns)
    names = ("run_id", "dataset_id", "epoch", *plain, "exact")
    columns = ", ".join(map(db.dialect.identifier_preparer.quote, names))
    values, as_json = itemgetter(*plain), Json().process_bind_param
    bound = ((run_id, dataset_id, 0, *values(r), as_json(r["exact"], db.dialect)) for r in rows)
    if db.dialect.name == "postgresql":
        cursor = psycopg_connection(db).cursor()
        with cursor, cursor.copy(f"COPY {tasks.name} ({columns}) FROM STDIN") as copy:
            for row in bound:
                copy.write_row(row)
        return
    marks = ", ".join("?" * len(names))
    for chunk in batched(bound, _ROWS_PER_INSERT):
        db.exec_driver_sql(f"INSERT INTO {tasks.name} ({columns}) VALUES ({marks})", chunk)


def _draw_from_files(db: Connection, run: Run, order: TaskOrder, count: int) -> int:
    drawn, query = 0, _next_tasks(run.id, order.epochs)
    while drawn < count and (rows := db.execute(query, {"limit": count - drawn}).all()):
        # Only one epoch's tasks at a time: the next epoch's order includes these again.
        rows = [row for row in rows if row.epoch == rows[0].epoch]
        _queue_groups(db, run, [row.id for row in rows], rows[0].epoch)
        moved = [(r.id, r.epoch + 1, order.turn(r.position, r.epoch + 1)) for r in rows]
        update_rows(db, [tasks.c.epoch, tasks.c.turn], moved)
        drawn += len(rows)
    return drawn


def _draw_posted(db: Connection, run: Run, count: int, *, before_files: bool) -> int:
    query = _next_posted(run.id, before_files=before_files)
    if count <= 0 or not (ids := db.scalars(query, {"limit": count}).all()):
        return 0
    # They count towards the files' present epoch, so that they hold up no earlier one's end.
    _queue_groups(db, run, ids, epochs_drawn(db, run))
    db.execute(tasks.update().where(tasks.c.id.in_(ids)).values(epoch=1))
    return len(ids)


def _queue_groups(db: Connection, run: Run, task_ids: Iterable[int], epoch: int) -> None:
    same = {"run_id": run.id, "epoch": epoch, "status": "queued", "given": False}
    same |= {"fence": 0, "lost_leases": 0, "trained_count": 0}
    columns = [groups.c[name] for name in ("task_id", *same)]
    insert_rows(db, columns, [(task_id, *same.values()) for task_id in task_ids])


@cache  # like the next query, as both are run under the run's lock
def _next_posted(run_id: int, *, before_files: bool) -> sa.Select[int]:
    query = sa.select(tasks.c.id).filter_by(dataset_id=_dataset(run_id, POSTED), epoch=0)
    if before_files:
        query = query.where(tasks.c.turn < TURNS_PER_PRIORITY)
    return query.order_by(tasks.c.turn).limit(sa.bindparam("limit"))


@cache
def _next_tasks(run_id: int, epochs: int | None) -> sa.Select[int, int, int]:
    query = sa.select(tasks.c.id, tasks.c.position, tasks.c.epoch).where(
        tasks.c.dataset_id == _dataset(run_id, "train"), tasks.c.skip_reason.is_(None)
    )
    if epochs is not None:
        query = query.where(tasks.c.epoch < epochs)
    return query.order_by(tasks.c.epoch, tasks.c.turn).limit(sa.bindparam("limit"))


def _dataset(run_id: int, split: str) -> sa.ScalarSelect[int]:
    return sa.select(datasets.c.id).filter_by(run_id=run_id, split=split).scalar_subquery()


@contextmanager
def _large_cache(db: Connection) -> Iterator[None]:
    """Keep the queue's index in SQLite's memory, as shuffled turns land all over it."""
    if db.dialect.name != "sqlite":
        yield
        return
    usual = db.exec_driver_sql("PRAGMA cache_size").scalar_one()
    db.exec_driver_sql(f"PRAGMA cache_size = -{_CACHE_KIB}")
    try:
        yield
    finally:
        db.exec_driver_sql(f"PRAGMA cache_size = {usual}")


def _as_text(value: object) -> str | None:
    if value is None:
        return None
    return storable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))

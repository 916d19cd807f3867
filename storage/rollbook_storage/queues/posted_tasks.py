"""Tasks that are posted to a run through the API: adding, reading and cancelling them.

They form one data set, whose row is the lock that posters share. A client may give a task an
idempotency key, so that repeating a request whose answer was lost adds nothing twice.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.errors import ConflictError, NotFoundError, QueueFullError
from rollbook_core.types import Task
from rollbook_storage.db.columns import DbRow, Id, Query, Text, storable
from rollbook_storage.db.schema import BEING_SAMPLED, datasets, groups, tasks
from rollbook_storage.queries.pages import Page, Paging, RowDict
from rollbook_storage.queues.held_out import are_held_out, skip_tasks
from rollbook_storage.queues.tasks import (
    CANCELLED,
    POSTED,
    TASK_COLUMNS,
    TURNS_PER_PRIORITY,
    TaskOrder,
    TaskRow,
    insert_tasks,
    posted_and_waiting,
    task_from,
    task_row,
)
from rollbook_storage.store import Run, insert

_UNSHUFFLED = TaskOrder(None)
_view = sa.table(
    "tasks",
    sa.column("task_id", Id),
    *(sa.column(name, Text) for name in ("split", "status", "reason", "source")),
)


@dataclass(frozen=True)
class Posting:
    task: Task  # with an empty key, it is given its number among the posted tasks
    priority: int = 0
    idempotency_key: str | None = None
    digest: str | None = None  # of its content, which a repeat of that key must share


@dataclass(frozen=True)
class Receipt:
    task_id: int
    created: bool
    held_out: bool


def post_tasks(run: Run, postings: Sequence[Posting], max_waiting: int) -> list[Receipt]:
    """Queue tasks, all or none. A known idempotency key gets the task that first had it."""
    keys = [each.idempotency_key and storable(each.idempotency_key) for each in postings]
    with run.change() as db:
        dataset = _lock_dataset(db, run)
        known = _known_keys(db, dataset.id, {key for key in keys if key})
        digests = {key: row.digest for key, row in known.items()}
        new: dict[int, TaskRow] = {}
        for index, (key, posting) in enumerate(zip(keys, postings, strict=True)):
            if not key or key not in digests:
                new[index] = _row(posting, key, dataset.posted + len(new))
            if key and digests.setdefault(key, posting.digest) != posting.digest:
                raise ConflictError(f"The idempotency key {key!r} was used for another task.")
        _check_capacity(db, run, dataset.posted, len(new), max_waiting)
        ids = dict(zip(new, _insert(db, run, dataset, list(new.values())), strict=True))
        with _planned_afresh(db):
            held = are_held_out(db, run, [posting.task for posting in postings])
        skip_tasks(db, [task_id for index, task_id in ids.items() if held[index]])
    by_key = {key: row.id for key, row in known.items()}
    by_key |= {keys[index]: task_id for index, task_id in ids.items()}
    return [
        Receipt(ids.get(index) or by_key[key], created=index in ids, held_out=held[index])
        for index, key in enumerate(keys)
    ]


def cancel_task(run: Run, task_id: int) -> None:
    """Take a training task out of the queue, and drop its groups that are not yet sampled."""
    with run.change() as db:
        status = run.lock(db).status
        found = sa.select(tasks.c.epoch, tasks.c.skip_reason, datasets.c.split).join(datasets)
        task = db.execute(found.where(tasks.c.run_id == run.id, tasks.c.id == task_id)).first()
        if task is None:
            raise _no_task(run, task_id)
        if task.skip_reason == CANCELLED:
            return
        if task.split not in ("train", POSTED) or status == "finished":
            raise ConflictError("Only a training task of an unfinished run can be cancelled.")
        unsampled = groups.c.task_id == task_id, groups.c.status.in_(BEING_SAMPLED)
        # One that is back for a few more rollouts has been sampled.
        new = sa.select(groups.c.id).where(*unsampled, groups.c.missing.is_(None))
        ids = db.scalars(new.order_by(groups.c.id).with_for_update(key_share=True)).all()
        drop = groups.update().where(groups.c.id.in_(ids))
        drop = drop.values(status="dropped", reason=CANCELLED)
        dropped = db.execute(drop.values(worker_id=None)).rowcount
        if task.split == POSTED and task.epoch and not dropped:
            raise ConflictError(f"Task {task_id} has been sampled already.")
        epoch = 1 if task.split == POSTED else task.epoch  # out of the queue's part of the index
        db.execute(tasks.update().filter_by(id=task_id).values(skip_reason=CANCELLED, epoch=epoch))


def page_of_tasks(run: Run, paging: Paging, equal: Mapping[str, str]) -> Page:
    """Return tasks as the `tasks` view has them, and with their exact content."""
    query = _tasks_of(run).where(*(_view.c[name] == value for name, value in equal.items()))
    if paging.after:  # on both sides of the join, as planners carry no bound across one
        query = query.where(
            *(paging.beyond([i], paging.after) for i in (tasks.c.id, _view.c.task_id))
        )
    with run.read() as db:
        rows = db.execute(paging.in_order(query, tasks.c.id).limit(paging.limit + 1)).all()
    has_more = len(rows) > paging.limit
    next_key = (rows[-2].task_id,) if has_more else None
    return Page([_as_dict(row) for row in rows[: paging.limit]], next_key)


def find_task(run: Run, task_id: int) -> RowDict:
    with run.read() as db:
        if (row := db.execute(_tasks_of(run).where(tasks.c.id == task_id)).first()) is None:
            raise _no_task(run, task_id)
    return _as_dict(row)


def _tasks_of(run: Run) -> Query:
    return (
        sa.select(_view, *TASK_COLUMNS, tasks.c.turn, tasks.c.idempotency_key)
        .add_columns((datasets.c.split == POSTED).label("is_posted"))
        .select_from(tasks.join(datasets).join(_view, _view.c.task_id == tasks.c.id))
        .where(tasks.c.run_id == run.id)
    )


def _as_dict(row: DbRow) -> RowDict:
    task = task_from(row)
    return {
        **{name: getattr(row, name) for name in (*_view.c.keys(), "idempotency_key")},
        **{name: getattr(task, name) for name in ("key", "prompt", "answer", "columns")},
        "priority": -(row.turn // TURNS_PER_PRIORITY) if row.is_posted else None,
    }


def _lock_dataset(db: Connection, run: Run) -> DbRow:
    """Posters wait for each other here, and not on the run's row, which samplers need."""
    key = {"run_id": run.id, "split": POSTED, "digest": POSTED}
    mine = sa.select(*datasets.c["id", "posted"]).filter_by(**key).with_for_update(key_share=True)
    if row := db.execute(mine).first():
        return row
    db.execute(insert(db, datasets).values(**key, source="api", posted=0).on_conflict_do_nothing())
    return db.execute(mine).one()


def _known_keys(db: Connection, dataset_id: int, keys: set[str]) -> dict[str | None, DbRow]:
    if not keys:
        return {}
    query = sa.select(*tasks.c["id", "idempotency_key", "digest"]).where(_in_dataset(dataset_id))
    with _planned_afresh(db):
        rows = db.execute(query.where(tasks.c.idempotency_key.in_(keys))).all()
    return {row.idempotency_key: row for row in rows}


@contextmanager
def _planned_afresh(db: Connection) -> Iterator[None]:
    """Postgres's cached plan for a long IN list may compare each row with every value."""
    if is_postgres := db.dialect.name == "postgresql":
        db.exec_driver_sql("SET LOCAL plan_cache_mode = force_custom_plan")
    yield
    if is_postgres:  # or it would plan each foreign key's check too
        db.exec_driver_sql("SET LOCAL plan_cache_mode = DEFAULT")


def _row(posting: Posting, key: str | None, position: int) -> TaskRow:
    row = task_row(posting.task, position, _UNSHUFFLED)
    row["key"] = row["key"] or f"api/{position + 1}"
    row["turn"] -= posting.priority * TURNS_PER_PRIORITY
    row["idempotency_key"], row["digest"] = key, posting.digest
    return row


def _check_capacity(db: Connection, run: Run, ever_posted: int, count: int, limit: int) -> None:
    if not count or ever_posted + count <= limit:  # then there is no need to count
        return
    waiting = db.execute(sa.select(sa.func.count()).where(posted_and_waiting(run))).scalar_one()
    if waiting + count > limit:
        raise QueueFullError(
            f"{waiting} tasks are waiting, and {count} more would be over {limit}."
        )


def _insert(db: Connection, run: Run, dataset: DbRow, rows: list[TaskRow]) -> list[int]:
    if not rows:
        return []
    before = db.scalar(sa.select(sa.func.max(tasks.c.id))) or 0
    insert_tasks(db, run.id, dataset.id, rows, "idempotency_key", "digest")
    counted = datasets.update().filter_by(id=dataset.id).values(posted=dataset.posted + len(rows))
    db.execute(counted)
    added = sa.select(tasks.c.id).where(tasks.c.id > before, _in_dataset(dataset.id))
    return list(db.scalars(added.order_by(tasks.c.id)))


def _in_dataset(dataset_id: int) -> sa.ColumnElement[bool]:
    """`+ 0` keeps planners from the queue's index, which would go through all of the set."""
    return tasks.c.dataset_id + 0 == dataset_id


def _no_task(run: Run, task_id: int) -> NotFoundError:
    return NotFoundError(f"Run {run.name} has no task {task_id}.")

"""Adding training tasks to a stopped run.

The run's file has grown, or there is another beside it. Tasks are matched by content, so the new
ones may stand anywhere. They join the same data set, which from then on is drawn in the order that
the new file would have had all along.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.data.names import IMAGES, VIDEOS
from rollbook_core.errors import DataError
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.types import Task
from rollbook_storage.db.bulk import batched, update_rows
from rollbook_storage.db.schema import SET_ASIDE, datasets, tasks
from rollbook_storage.queues.tasks import (
    TASK_COLUMNS,
    TaskOrder,
    TaskRow,
    epochs_drawn,
    insert_tasks,
    task_from,
    task_row,
)
from rollbook_storage.store import Run
from rollbook_storage.weights.versions import newest_checkpoint

_ROWS_AT_ONCE = 2000
_PATHS = (IMAGES, VIDEOS, "video_cache")
_Stored = dict[bytes, list[tuple[int, int, int]]]  # by content: id, position and epoch, last first


class MissingTasksError(DataError):
    """The new tasks do not include all that the run has."""

    def __init__(self, count: int, first: Task) -> None:
        super().__init__(f"{count} of the run's tasks are missing, first {first.key}.")
        self.count, self.first = count, first


def extend_training_set(
    run: Run,
    source: str,
    digest: str,
    content: Iterable[Task],
    order: TaskOrder,
    split_off: Iterable[Task] = (),
) -> int:
    """Add those of the tasks that the run lacks, all or none, and return how many that is.

    Every task that it has must be among them, or now be `split_off` to be held out. No worker may
    be running.
    """
    with run.change() as db:
        run.lock(db)
        dataset = db.execute(sa.select(datasets).filter_by(run_id=run.id, split="train")).one()
        mine = tasks.c.dataset_id == dataset.id
        stored, last_id = _by_content(db, mine), db.scalar(sa.select(sa.func.max(tasks.c.id)))
        # In epoch 0 they would be all that is drawn until they had caught up.
        epoch = min(epochs_drawn(db, run), (order.epochs or SET_ASIDE) - 1)
        moved: list[tuple[int, int, int]] = []

        def new_rows() -> Iterator[TaskRow]:
            for position, task in enumerate(content):
                if same := stored.get(content_digest(task)):
                    task_id, old_position, own_epoch = same.pop()
                    if position != old_position:
                        moved.append((task_id, position, order.turn(position, own_epoch)))
                else:
                    yield task_row(task, position, order) | {"turn": order.turn(position, epoch)}

        db.execute(tasks.update().where(mine).filter_by(source=None).values(source=dataset.source))
        insert_tasks(db, run.id, dataset.id, new_rows())
        for task in split_off:
            stored.pop(content_digest(task), None)
        if missing := [task_id for same in stored.values() for task_id, _, _ in same]:
            first = db.execute(sa.select(*TASK_COLUMNS).filter_by(id=min(missing))).one()
            raise MissingTasksError(len(missing), task_from(first))
        for some in batched(moved, _ROWS_AT_ONCE):
            update_rows(db, [tasks.c.position, tasks.c.turn], some)
        renamed = datasets.update().filter_by(id=dataset.id)
        db.execute(renamed.values(source=source, digest=digest, screened=None))
        added = tasks.update().where(mine, tasks.c.id > (last_id or 0))
        step = newest_checkpoint(db, run).step  # to which the run is about to go back
        return db.execute(added.values(epoch=epoch, first_epoch=epoch, added_step=step)).rowcount


def _by_content(db: Connection, where: sa.ColumnElement[bool]) -> _Stored:
    query = sa.select(*tasks.c["id", "position", "epoch"], *TASK_COLUMNS).where(where)
    query = query.order_by(tasks.c.position.desc()).execution_options(yield_per=_ROWS_AT_ONCE)
    stored: _Stored = defaultdict(list)
    for row in db.execute(query):
        stored[content_digest(task_from(row))].append((row.id, row.position, row.epoch % SET_ASIDE))
    return stored


def content_digest(task: Task) -> bytes:
    """A picture counts by its stored content, and not by where its file lies."""
    columns = task.columns
    if SHOWN in columns:
        columns = {name: value for name, value in columns.items() if name not in _PATHS}
    text = json.dumps([task.prompt, task.answer, columns], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()

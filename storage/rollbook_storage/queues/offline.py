"""Offline training: sampling is off, and the trajectories come from files or from a stored run.

They are copied in as groups that are scored already. In the tables, offline data is called `given`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.types import Task, Trajectory
from rollbook_storage.db.bulk import batched
from rollbook_storage.db.schema import HELD_OUT, datasets, groups, tasks, trajectories
from rollbook_storage.queries.user_sql import read_only_query
from rollbook_storage.queues.groups import Group, insert_trajectories, load_groups
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TaskOrder, find_dataset, task_row
from rollbook_storage.queues.training import TrainingQueue
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run
from rollbook_storage.weights.versions import Version

# A task, and trajectories with their rewards if they have any.
OfflineGroup = tuple[Task, list[tuple[Trajectory, float | None]]]
_GROUPS_PER_BATCH = 256
_UNLIMITED = 1 << 30


def choose_stored(source: Run, where: str | None) -> list[tuple[int, int]]:
    """Return (group, trajectory) ids of the run's own training rollouts that meet a condition."""
    name = source.name.replace("'", "''")
    # Held-out rollouts are removed first, so that no condition can bring them in.
    query = f"""SELECT group_id, trajectory_id FROM (
                    SELECT * FROM trajectories
                    WHERE run = '{name}' AND split = 'train'
                      AND origin <> 'given' AND reward IS NOT NULL
                ) AS trajectories WHERE {where or "1 = 1"}\n ORDER BY group_id, trajectory_id"""
    with read_only_query(source.store.database, query) as (_, rows):
        return [(group_id, trajectory_id) for group_id, trajectory_id in rows]


def choose_offline(source: Run, dataset_id: int) -> list[tuple[int, int]]:
    """Return the same for all of an offline data set."""
    query = sa.select(groups.c.id, trajectories.c.id).select_from(
        groups.join(tasks).join(trajectories)
    )
    with source.read() as db:
        found = db.execute(query.where(tasks.c.dataset_id == dataset_id))
        return sorted((group_id, trajectory_id) for group_id, trajectory_id in found)


def read_stored(source: Run, chosen: list[tuple[int, int]]) -> Iterator[OfflineGroup]:
    """Yield what `choose_stored` chose, group by group."""
    by_group = (
        (key, {i for _, i in ids}) for key, ids in groupby(chosen, key=lambda pair: pair[0])
    )
    for chunk in batched(by_group, _GROUPS_PER_BATCH):
        wanted = dict(chunk)
        with source.read() as db:
            found = load_groups(db, wanted)
        for group in found:
            records = [record for record in group.records if record.id in wanted[group.id]]
            yield group.task, [(replace(r.trajectory, origin="given"), r.reward) for r in records]


def find_offline(run: Run, digest: str) -> int | None:
    return find_dataset(run, "given", digest)


def add_offline(run: Run, source: str, digest: str, content: Iterable[OfflineGroup]) -> int:
    """Store groups that are ready for their advantages, all or none. Return their data set's id."""
    with run.change() as db:
        new = datasets.insert().values(run_id=run.id, split="given", source=source, digest=digest)
        dataset_id: int = db.execute(new.returning(datasets.c.id)).scalar_one()
        for chunk in batched(enumerate(content), _GROUPS_PER_BATCH):
            _add_chunk(db, run, dataset_id, chunk)
    return dataset_id


class OfflineQueue(TrainingQueue):
    """Hands out a data set's groups once an epoch. They have no version, so none goes stale."""

    def __init__(
        self,
        session: WorkerSession,
        budget: StalenessBudget,
        order: TaskOrder,
        dataset_id: int,
    ) -> None:
        epochs = order.epochs or _UNLIMITED
        super().__init__(session, replace(budget, max_trained_count=epochs), order)
        self._dataset_id = dataset_id
        self._rest_of_epoch: list[int] = []

    def take_over(self) -> Version:
        """Also give left-out groups another chance, as the settings may have changed."""
        checkpoint = super().take_over()
        with self._fenced() as db:
            left_out = self._with_status("dropped"), groups.c.reason.is_distinct_from(HELD_OUT)
            db.execute(groups.update().where(*left_out).values(status="scored"))
        return checkpoint

    def store_advantages(self, scored: Sequence[Group]) -> None:
        super().store_advantages(scored)
        empty = groups.c.id.in_([group.id for group in scored]), groups.c.reason.is_not(None)
        with self._fenced() as db:
            db.execute(groups.update().where(*empty).values(status="dropped"))

    def next_batch(self) -> list[Group]:
        size = self._budget.groups_per_step
        with self._run.read() as db:
            waiting = self._rest_of_epoch or self._least_trained(db)
            self._rest_of_epoch = waiting[size:]
            return load_groups(db, waiting[:size])

    def _epochs_ended(self, db: Connection) -> int:
        least = sa.select(sa.func.min(groups.c.trained_count))
        return db.scalar(least.where(self._with_status("scored", "ready", "trained"))) or 0

    def _with_status(self, *statuses: str) -> sa.ColumnElement[bool]:
        in_dataset = sa.exists().where(
            tasks.c.id == groups.c.task_id, tasks.c.dataset_id == self._dataset_id
        )
        return sa.and_(
            groups.c.run_id == self._run.id,
            groups.c.status.in_(statuses),
            in_dataset.correlate(groups),
        )

    def _least_trained(self, db: Connection) -> list[int]:
        """Return the groups that the present epoch has yet to train on, in its order."""
        query = sa.select(groups.c.id, groups.c.trained_count, tasks.c.position).join(tasks)
        rows = db.execute(query.where(self._with_status("ready", "trained"))).all()
        epoch = min((row.trained_count for row in rows), default=_UNLIMITED)
        if epoch >= self._budget.max_trained_count:
            return []
        due = [row for row in rows if row.trained_count == epoch]
        return [row.id for row in sorted(due, key=lambda r: self._order.turn(r.position, epoch))]


def _add_chunk(
    db: Connection, run: Run, dataset_id: int, chunk: list[tuple[int, OfflineGroup]]
) -> None:
    def insert(
        table: sa.Table, rows: Sequence[Mapping[str, object]], **values: object
    ) -> list[int]:
        new = table.insert().values(run_id=run.id, **values)
        return list(db.scalars(new.returning(table.c.id, sort_by_parameter_order=True), rows))

    rows = [task_row(task, position, TaskOrder(None)) for position, (task, _) in chunk]
    task_ids = insert(tasks, rows, dataset_id=dataset_id)
    group_ids = insert(
        groups, [{"task_id": i} for i in task_ids], epoch=0, status="scored", given=True
    )
    rollouts = [pairs for _, (_, pairs) in chunk]
    by_group = {i: [t for t, _ in pairs] for i, pairs in zip(group_ids, rollouts, strict=True)}
    rewards = [reward for pairs in rollouts for _, reward in pairs]
    db.execute(
        trajectories.update().where(trajectories.c.id == sa.bindparam("trajectory")),
        [
            {"trajectory": i, "reward": reward}
            for i, reward in zip(insert_trajectories(db, by_group), rewards, strict=True)
        ],
    )

"""The sampler's side of the store: admission, leases and accepting trajectories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.types import Split, Task, Trajectory
from rollbook_storage.db.bulk import update_rows
from rollbook_storage.db.notifications import announce
from rollbook_storage.db.schema import LEASED, evals, groups, tasks, trajectories
from rollbook_storage.queues.groups import in_training, insert_trajectories
from rollbook_storage.queues.held_out import are_held_out, skip_tasks
from rollbook_storage.queues.leases import Lease, Waiting, end_leases, lock_held, release_expired
from rollbook_storage.queues.queue_counts import QueueCounts, count_queue
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TASK_COLUMNS, TaskOrder, draw_tasks, task_from, task_row
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.weights.versions import steps_of

_STORED = sa.select(sa.func.count()).where(trajectories.c.group_id == groups.c.id)
_ASSIGNED = (
    sa.select(*groups.c["id", "eval_id", "epoch", "missing"], tasks.c.position)
    .add_columns(_STORED.scalar_subquery().label("stored"), *TASK_COLUMNS)
    .join_from(groups, tasks)
    .where(groups.c.id.in_(sa.bindparam("ids", expanding=True)))
    .order_by(groups.c.id)
)


@dataclass(frozen=True)
class Assignment:
    """A leased group that is to be sampled."""

    lease: Lease
    split: Split
    task: Task
    position: int
    epoch: int
    slots: range  # the places in the group of the rollouts to sample


class SamplingQueue:
    def __init__(
        self, member: WorkerSession, staleness_budget: StalenessBudget | None, order: TaskOrder
    ) -> None:
        """Without a pace, only held-out tasks are handed out."""
        self._session, self._run = member, member.run
        self._staleness_budget, self._order = staleness_budget, order
        queued = in_training(self._run, "queued")
        self._queued = Waiting(self._run, "sampling", queued)
        self._repairs = Waiting(self._run, "sampling", queued, groups.c.missing.is_not(None))
        self._was_served = False  # by its last claim, with room to spare

    def claim(self, version: int, rollouts: int, group_size: int) -> list[Assignment]:
        """Lease about `rollouts` rollouts' worth of the work that `version` is fit for."""
        # When the seats are taken every sampler asks in vain, and must not queue for the lock to.
        if not (self._was_served or self._is_promising(count_queue(None, self._run, version))):
            return []
        with self._run.write() as db:
            self._run.lock_in_turn(db)
            if (counts := count_queue(db, self._run, version)).expired:
                release_expired(db, self._run, *LEASED)
                counts = count_queue(db, self._run, version)
            leases = []
            if counts.is_open:  # training first, so that the learner has work during an evaluation
                leases = self._admit(db, counts, rollouts // group_size)
                spare = rollouts - len(leases) * group_size
                leases += self._take_held_out(db, counts, version, spare)
            self._was_served = bool(leases) and counts.room(self._staleness_budget) > len(leases)
            return self._assignments(db, leases, group_size)

    def submit(self, finished: Mapping[Lease, Sequence[Trajectory]]) -> set[int]:
        """Store whole groups, and return the ids of those whose lease still held.

        It needs no lock on the run. A rollback begins by locking the groups being sampled, so it
        either sees these trajectories or has them refused.
        """
        with self._run.change("rewarder") as db:
            held = lock_held(db, finished)
            accepted = {
                lease.group_id: members
                for lease, members in finished.items()
                if lease.group_id in held and held[lease.group_id].fence == lease.fence
            }
            used = {i: {v for each in them for v in each.versions} for i, them in accepted.items()}
            oldest = [min(numbers) for numbers in used.values() if numbers]
            steps = steps_of(db, self._run, oldest)
            ended = [(i, "sampled", None, *_ages(held[i], used[i], steps)) for i in accepted]
            names = "status", "worker_id", "policy_step", "newest_version"
            update_rows(db, [groups.c[name] for name in names], ended)
            insert_trajectories(db, accepted)
        return set(accepted)

    def skip(self, lease: Lease, reason: str) -> None:
        """End a group whose task can never be sampled, and take the task out of the queue."""
        with self._run.change() as db:
            self._run.lock(db)
            if end_leases(db, [lease], status="failed", reason=reason):
                task = sa.select(groups.c.task_id).filter_by(id=lease.group_id).scalar_subquery()
                usable = tasks.update().filter_by(id=task, skip_reason=None)
                db.execute(usable.values(skip_reason=reason))

    def replace_task(self, lease: Lease, task: Task) -> None:
        """Store a leased group's task anew, now that its pictures are fitted to the model.

        Only now can it be told from a held-out task. If it is one, its lease ends.
        """
        row = task_row(task, 0, self._order)
        content = {column.name: row[column.name] for column in TASK_COLUMNS}
        its_id = sa.select(groups.c.task_id).filter_by(id=lease.group_id).scalar_subquery()
        with self._run.change() as db:
            replaced = tasks.update().where(tasks.c.id == its_id).values(**content)
            task_ids = db.scalars(replaced.returning(tasks.c.id)).all()
            if any(are_held_out(db, self._run, [task])):
                skip_tasks(db, task_ids)

    def _is_promising(self, counts: QueueCounts) -> bool:
        has_work = counts.held_out or counts.repairs or counts.room(self._staleness_budget)
        return bool(counts.expired or (counts.is_open and has_work))

    def _admit(self, db: Connection, counts: QueueCounts, most: int) -> list[Lease]:
        if self._staleness_budget is None or most < 1:
            return []
        repairs = self._repairs.take(db, self._session.id, most) if counts.repairs else []
        if (count := min(most - len(repairs), counts.room(self._staleness_budget))) == 0:
            return repairs
        waiting = counts.drawn + counts.repairs - len(repairs)
        draw_tasks(db, self._run, self._order, count - waiting)
        return repairs + self._queued.take(
            db, self._session.id, count, policy_step=counts.policy_step
        )

    def _take_held_out(
        self, db: Connection, counts: QueueCounts, version: int, most: int
    ) -> list[Lease]:
        if not counts.held_out or most < 1:
            return []
        mine = sa.select(evals.c.id).filter_by(run_id=self._run.id, version=version)
        leases = Waiting(self._run, "sampling", groups.c.eval_id.in_(mine)).take(
            db, self._session.id, most
        )
        if len(leases) == counts.held_out:  # samplers are now free to move on from this version
            announce(db, self._run.id, "sampler")
        return leases

    def _assignments(self, db: Connection, leases: list[Lease], size: int) -> list[Assignment]:
        if not leases:
            return []
        by_id = {lease.group_id: lease for lease in leases}
        return [
            Assignment(
                by_id[row.id],
                "eval" if row.eval_id else "train",
                task_from(row),
                row.position,
                row.epoch,
                range(row.stored, row.stored + (1 if row.eval_id else row.missing or size)),
            )
            for row in db.execute(_ASSIGNED, {"ids": list(by_id)})
        ]


def _ages(group: sa.Row[Any], used: set[int], steps: Mapping[int, int]) -> tuple[int, int | None]:
    """Return a group's new oldest step and newest version, counting its earlier rollouts."""
    if not used:  # every rollout failed before its first token
        return group.policy_step, group.newest_version
    if group.missing is None:
        return steps[min(used)], max(used)
    return min(steps[min(used)], group.policy_step), max(*used, group.newest_version or 0)

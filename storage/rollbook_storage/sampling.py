"""The sampler's side of the store: admission, leases and accepting trajectories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.records import Split, Task, Trajectory
from rollbook_storage.groups import in_training, insert_trajectories, seated_groups
from rollbook_storage.leases import Lease, end_leases, release_expired, take_leases
from rollbook_storage.pacing import Pace
from rollbook_storage.schema import evals, groups, tasks, trajectories
from rollbook_storage.tasks import TASK_COLUMNS, TaskOrder, draw_tasks, task_from, task_row
from rollbook_storage.versions import find_version, newest_version
from rollbook_storage.workers import Member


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
    def __init__(self, member: Member, pace: Pace | None, order: TaskOrder) -> None:
        """Without a pace, only held-out tasks are handed out."""
        self._member, self._run = member, member.run
        self._pace, self._order = pace, order

    def claim(self, version: int, rollouts: int, group_size: int) -> list[Assignment]:
        """Lease about `rollouts` rollouts' worth of the work that `version` is fit for."""
        with self._run.write() as db:
            is_paused = self._run.lock(db).status == "paused"
            release_expired(db, self._run)
            held = find_version(db, self._run, version)
            if held.abandoned or is_paused:
                return []
            # Training first, so that the learner has work during an evaluation.
            leases = self._admit(db, held.step, rollouts // group_size)
            leases += self._take_held_out(db, version, rollouts - len(leases) * group_size)
            return self._assignments(db, leases, group_size)

    def submit(self, finished: Mapping[Lease, Sequence[Trajectory]]) -> set[int]:
        """Store whole groups, and return the ids of those whose lease still held."""
        accepted: dict[int, Sequence[Trajectory]] = {}
        with self._run.change() as db:
            self._run.lock(db)
            for lease, members in finished.items():
                used = {version for each in members for version in each.versions}
                ages = {}
                if used:  # none is if every rollout failed before its first token
                    ages = _versions_used(find_version(db, self._run, min(used)).step, max(used))
                if end_leases(db, [lease], status="sampled", **ages):
                    accepted[lease.group_id] = members
            insert_trajectories(db, accepted)
        return set(accepted)

    def skip(self, lease: Lease, reason: str) -> None:
        """End a group whose task can never be sampled, and take the task out of the queue."""
        with self._run.change() as db:
            self._run.lock(db)
            if end_leases(db, [lease], status="failed", reason=reason):
                task = sa.select(groups.c.task_id).filter_by(id=lease.group_id).scalar_subquery()
                db.execute(tasks.update().where(tasks.c.id == task).values(skip_reason=reason))

    def replace_task(self, lease: Lease, task: Task) -> None:
        """Store a leased group's task anew, now that its pictures are fitted to the model."""
        row = task_row(task, 0, self._order)
        content = {column.name: row[column.name] for column in TASK_COLUMNS}
        its_id = sa.select(groups.c.task_id).filter_by(id=lease.group_id).scalar_subquery()
        with self._run.write() as db:
            db.execute(tasks.update().where(tasks.c.id == its_id).values(**content))

    def _admit(self, db: Connection, policy_step: int, most: int) -> list[Lease]:
        if self._pace is None or most < 1:
            return []
        queued, is_new = in_training(self._run, "queued"), groups.c.missing.is_(None)
        repairs = self._take(db, queued, ~is_new, limit=most)
        done = newest_version(db, self._run).step
        room = self._pace.room(seated_groups(db, self._run), done, policy_step)
        if (count := min(most - len(repairs), room)) == 0:
            return repairs
        waiting = db.execute(sa.select(sa.func.count()).where(queued)).scalar_one()
        draw_tasks(db, self._run, self._order, count - waiting)
        return repairs + self._take(db, queued, limit=count, policy_step=policy_step)

    def _take_held_out(self, db: Connection, version: int, most: int) -> list[Lease]:
        mine = sa.select(evals.c.id).filter_by(run_id=self._run.id, version=version)
        return self._take(db, groups.c.eval_id.in_(mine), limit=most) if most > 0 else []

    def _take(self, db: Connection, *which: sa.ColumnElement[bool], **options: Any) -> list[Lease]:
        return take_leases(db, self._run, self._member.id, "sampling", *which, **options)

    def _assignments(self, db: Connection, leases: list[Lease], size: int) -> list[Assignment]:
        if not leases:
            return []
        stored = sa.select(sa.func.count()).where(trajectories.c.group_id == groups.c.id)
        query = (
            sa.select(*groups.c["id", "eval_id", "epoch", "missing"], tasks.c.position)
            .add_columns(stored.scalar_subquery().label("stored"), *TASK_COLUMNS)
            .join_from(groups, tasks)
            .where(groups.c.id.in_([lease.group_id for lease in leases]))
            .order_by(groups.c.id)
        )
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
            for row in db.execute(query)
        ]


def _versions_used(step: int, newest: int) -> dict[str, Any]:
    """Return a group's new oldest step and newest version, counting its earlier rollouts."""
    repaired = groups.c.missing.is_not(None)
    older = sa.and_(repaired, groups.c.policy_step < step)
    newer = sa.and_(repaired, groups.c.newest_version > newest)
    return {
        "policy_step": sa.case((older, groups.c.policy_step), else_=step),
        "newest_version": sa.case((newer, groups.c.newest_version), else_=newest),
    }

"""The sampler's side of the store: admitting groups, leasing them and storing their trajectories.

A claim counts the open groups, asks the staleness budget how many more may start, draws that many
tasks and leases their groups. It does so under the run's lock, so two samplers never take the same
batch slot. Groups that only need a failed rollout replaced come first, as they have a slot already.
Whatever capacity is left goes to evaluations, which need no slot.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.types import Split, Task, Trajectory
from rollbook_storage.db.bulk import update_rows
from rollbook_storage.db.columns import DbRow
from rollbook_storage.db.notifications import notify
from rollbook_storage.db.schema import LEASED, evals, groups, tasks, trajectories
from rollbook_storage.queues.groups import in_training, insert_trajectories
from rollbook_storage.queues.held_out import are_held_out, skip_tasks
from rollbook_storage.queues.leases import Lease, LeaseQueue, end_leases, lock_held, release_expired
from rollbook_storage.queues.queue_counts import QueueCounts, count_queue
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TASK_COLUMNS, TaskOrder, draw_tasks, task_from, task_row
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.weights.versions import steps_of

# Drawing is most of a claim's round trips under the lock. So a large run draws for several claims
# at once, but so few that a task that is posted later hardly waits.
_IN_FLIGHT_FOR_EACH_AHEAD = 32
_TASK_CONTENT = {column.name for column in TASK_COLUMNS}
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
    position: int  # of the task in its data set
    epoch: int
    slots: range  # the indices in the group of the rollouts to sample


class SamplingQueue:
    def __init__(
        self, session: WorkerSession, budget: StalenessBudget | None, order: TaskOrder
    ) -> None:
        """Without a budget, only evaluations are handed out."""
        self._session, self._run = session, session.run
        self._budget, self._order = budget, order
        queued = in_training(self._run, "queued")
        self._queued = LeaseQueue(self._run, "sampling", queued)
        self._resamples = LeaseQueue(self._run, "sampling", queued, groups.c.missing.is_not(None))
        self._expects_work = False  # its last claim got some, and left batch slots free

    def claim(
        self, version: int, rollouts: int, group_size: int, eval_size: int = 1
    ) -> list[Assignment]:
        """Lease about `rollouts` rollouts' worth of the work that `version` is fit for.

        A training group has `group_size` rollouts, and a held-out one `eval_size`.
        """
        # With all slots taken every sampler asks in vain, so it first counts without the lock.
        if not (self._expects_work or self._may_have_work(count_queue(None, self._run, version))):
            return []
        with self._run.write() as db:
            self._run.lock_for_admission(db)
            counts = count_queue(db, self._run, version)
            if counts.expired_leases:
                release_expired(db, self._run, *LEASED)
                counts = count_queue(db, self._run, version)
            leases = []
            if counts.is_open:  # training first, so that the learner has work during an evaluation
                leases = self._admit(db, counts, rollouts // group_size)
                spare = rollouts - len(leases) * group_size
                leases += self._take_eval_groups(db, counts, version, spare // eval_size)
        self._expects_work = bool(leases) and counts.admissible(self._budget) > len(leases)
        return self._assignments(leases, group_size, eval_size)

    def submit(self, finished: Mapping[Lease, Sequence[Trajectory]]) -> set[int]:
        """Store whole groups, and return the ids of those whose lease still held.

        It needs no lock on the run. A rollback begins by locking the groups being sampled, so it
        either sees these trajectories or has them refused.
        """
        with self._run.change("rewarder") as db:
            held = lock_held(db, finished)
            accepted = {
                lease.group_id: rollouts
                for lease, rollouts in finished.items()
                if lease.group_id in held and held[lease.group_id].fence == lease.fence
            }
            used = {
                group_id: {version for each in rollouts for version in each.versions}
                for group_id, rollouts in accepted.items()
            }
            steps = steps_of(db, self._run, [min(numbers) for numbers in used.values() if numbers])
            ended = [(i, "sampled", None, *_age_after(held[i], used[i], steps)) for i in accepted]
            names = "status", "worker_id", "policy_step", "newest_version"
            update_rows(db, [groups.c[name] for name in names], ended)
            for group_id in accepted:
                if held[group_id].eval_id is not None:  # it is never trained on
                    accepted[group_id] = [_without_experts(each) for each in accepted[group_id]]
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
        content = {name: value for name, value in row.items() if name in _TASK_CONTENT}
        its_id = sa.select(groups.c.task_id).filter_by(id=lease.group_id).scalar_subquery()
        with self._run.change() as db:
            replaced = tasks.update().where(tasks.c.id == its_id).values(**content)
            task_ids = db.scalars(replaced.returning(tasks.c.id)).all()
            if any(are_held_out(db, self._run, [task])):
                skip_tasks(db, task_ids)

    def _may_have_work(self, counts: QueueCounts) -> bool:
        has_work = counts.eval_groups or counts.resamples or counts.admissible(self._budget)
        return bool(counts.expired_leases or (counts.is_open and has_work))

    def _admit(self, db: Connection, counts: QueueCounts, limit: int) -> list[Lease]:
        """Lease up to `limit` training groups: resamples, then new ones while slots are free."""
        if self._budget is None or limit < 1:
            return []
        worker = self._session.id
        resamples = self._resamples.take(db, worker, limit) if counts.resamples else []
        count = min(limit - len(resamples), counts.admissible(self._budget))
        if count == 0:
            return resamples
        already_queued = counts.unadmitted + counts.resamples - len(resamples)
        if already_queued < count:
            ahead = counts.untrained // _IN_FLIGHT_FOR_EACH_AHEAD
            wanted = min(count + ahead, counts.admissible(self._budget))
            draw_tasks(db, self._run, self._order, wanted - already_queued)
        return resamples + self._queued.take(db, worker, count, policy_step=counts.policy_step)

    def _take_eval_groups(
        self, db: Connection, counts: QueueCounts, version: int, limit: int
    ) -> list[Lease]:
        if not counts.eval_groups or limit < 1:
            return []
        mine = sa.select(evals.c.id).filter_by(run_id=self._run.id, version=version)
        queue = LeaseQueue(self._run, "sampling", groups.c.eval_id.in_(mine))
        leases = queue.take(db, self._session.id, limit)
        if len(leases) == counts.eval_groups:  # samplers are now free to move on from this version
            notify(db, self._run.id, "sampler")
        return leases

    def _assignments(self, leases: list[Lease], size: int, eval_size: int) -> list[Assignment]:
        if not leases:
            return []
        by_id = {lease.group_id: lease for lease in leases}
        assignments = []
        for row in self._run.store.database.run_alone(_ASSIGNED, ids=list(by_id)):
            split: Split = "eval" if row.eval_id else "train"
            rollouts = eval_size if row.eval_id else row.missing or size
            slots = range(row.stored, row.stored + rollouts)
            assignments.append(
                Assignment(by_id[row.id], split, task_from(row), row.position, row.epoch, slots)
            )
        return assignments


def _age_after(group: DbRow, used: set[int], steps: Mapping[int, int]) -> tuple[int, int | None]:
    """Return a group's new oldest step and newest version, counting its earlier rollouts."""
    if not used:  # every rollout failed before its first token
        return group.policy_step, group.newest_version
    if group.missing is None:
        return steps[min(used)], max(used)
    return min(steps[min(used)], group.policy_step), max(*used, group.newest_version or 0)


def _without_experts(trajectory: Trajectory) -> Trajectory:
    return replace(trajectory, rows=tuple(replace(row, experts=None) for row in trajectory.rows))

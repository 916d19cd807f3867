"""The learner's side of the store: advantages, batches, and the commit of a step.

A group counts as trained only once its step is committed. One transaction records the step, counts
the uses of its groups and gives the new weights the next version number. The weights are uploaded
afterwards, and `publish` then lets samplers see them. Only some versions are checkpoints, so a new
learner starts with `take_over`, which rolls the run back to the newest one (see `runs.recovery`).

The run's row names its one learner. Every write here locks that row and checks the name, so a
learner that was replaced while it was frozen can change nothing.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Literal

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.errors import LeaseLostError
from rollbook_core.types import Probe
from rollbook_storage.blobs import Manifest
from rollbook_storage.db.bulk import insert_rows, update_rows
from rollbook_storage.db.schema import (
    OPEN,
    QUEUE_ORDER,
    groups,
    metrics,
    steps,
    trajectories,
    uses,
    versions,
)
from rollbook_storage.queues.evals import queue_eval
from rollbook_storage.queues.flat_tasks import review_set_aside, review_tasks_of
from rollbook_storage.queues.groups import (
    Group,
    admitted_groups,
    any_group,
    in_training,
    load_groups,
    requeue_tasks,
    store_turn_advantages,
    with_terms,
    with_turn_advantages,
)
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.step_metrics import describe_rollouts, replaced_in
from rollbook_storage.queues.tasks import TaskOrder, epochs_drawn, has_tasks_left
from rollbook_storage.queues.teaching import with_teacher_scores
from rollbook_storage.runs.configs import newest_config
from rollbook_storage.runs.recovery import roll_back
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.weights.keeping import Retention, release_old_versions
from rollbook_storage.weights.versions import Version, newest_version, record_metrics

_SCORED_GROUPS_PER_READ = 256


@dataclass(frozen=True)
class StepResult:
    """What the learner reports of one step."""

    group_ids: list[int]
    loss: float | None
    trained_tokens: int
    max_staleness: int
    seconds: float
    skip_reason: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Publication:
    """A version whose blobs are all stored."""

    files: Manifest
    uploaded_bytes: int
    probe: Probe | None
    eval_dataset_ids: Sequence[int] = ()


class TrainingQueue:
    def __init__(
        self,
        session: WorkerSession,
        budget: StalenessBudget,
        order: TaskOrder,
        *,
        has_teacher: bool = False,
    ) -> None:
        self._session, self._run = session, session.run
        self._budget, self._order, self._has_teacher = budget, order, has_teacher

    def take_over(self) -> Version:
        """Fence out any earlier learner, and return the checkpoint that the run goes on from."""
        with self._run.change() as db:
            self._run.lock(db)
            self._run.update(db, learner_id=self._session.id)
            checkpoint = roll_back(db, self._run)
            review_set_aside(db, self._run, self._order.skip_flat_after)
            return checkpoint

    def scored_groups(self, weights: Mapping[str, float] | None = None) -> list[Group]:
        """Return groups whose scores are in and whose advantages are not.

        Given the rewards' weights, each record has the terms of its reward.
        """
        status = "taught" if self._has_teacher else "scored"
        query = sa.select(groups.c.id).where(self._with_status(status))
        with self._run.read() as db:
            ids = db.scalars(query.order_by(*QUEUE_ORDER).limit(_SCORED_GROUPS_PER_READ))
            found = self._load(db, ids.all())
            return with_terms(db, found, weights) if weights else found

    def store_advantages(self, scored: Sequence[Group]) -> None:
        """Store advantages and reasons. A group with nothing to train on gets a reason too."""
        ready = [(group.id, "ready", _why_empty(group)) for group in scored]
        records = [(r.id, r.advantage, r.left_out) for group in scored for r in group.records]
        with self._fenced() as db:
            update_rows(db, [groups.c.status, groups.c.reason], ready)
            update_rows(db, [trajectories.c.advantage, trajectories.c.left_out], records)
            store_turn_advantages(db, scored)
            if after := self._order.skip_flat_after:
                review_tasks_of(db, self._run, [group.id for group in scored], after)

    def resample(self, missing: Mapping[int, int]) -> None:
        """Send groups back for this many more rollouts each. They keep their batch slots."""
        again = [(group_id, "queued", count) for group_id, count in missing.items()]
        with self._fenced(wakes_samplers=True) as db:
            update_rows(db, [groups.c.status, groups.c.missing], again)

    def next_batch(self) -> list[Group] | None:
        """Return the next step's groups: None means wait, and [] that no data is left."""
        self._replace_empty()
        with self._run.read() as db:
            done = newest_version(db, self._run).step
            if self._has_too_few(db, done):
                return None
            admitted = admitted_groups(db, self._run)
            stale = [
                group.id for group in admitted if group.ready and self._budget.is_stale(group, done)
            ]
            if not stale:
                ids = self._budget.choose_batch(admitted, done, more_tasks=self._more_tasks(db))
                return None if ids is None else with_turn_advantages(db, self._load(db, ids))
        self._drop_stale(stale)
        return self.next_batch()

    def commit(self, result: StepResult, kind: Literal["full", "lora"]) -> Version:
        """In one transaction: record the step, count its groups as trained, number its version."""
        with self._fenced() as db:
            step = newest_version(db, self._run).step + 1
            # Abandoned versions count, so that a number never means two sets of weights.
            highest = sa.select(sa.func.max(versions.c.version)).filter_by(run_id=self._run.id)
            number = db.execute(highest).scalar_one() + 1
            new = {"run_id": self._run.id, "version": number, "step": step, "kind": kind}
            db.execute(versions.insert().values(**new))
            self._record_step(db, step, number, result)
            self._count_uses(db, step, result)
            return newest_version(db, self._run)

    def publish(self, number: int, publication: Publication) -> None:
        """Let samplers see a committed version."""
        probe = publication.probe and asdict(publication.probe)
        values = {"files": publication.files, "probe": probe}
        with self._fenced(wakes_samplers=True) as db:
            db.execute(versions.update().filter_by(run_id=self._run.id, version=number), values)
            record_metrics(db, self._run, number, {"published_bytes": publication.uploaded_bytes})
            for dataset_id in publication.eval_dataset_ids:
                queue_eval(db, self._run, dataset_id, number)

    def add_checkpoint(
        self, number: int, files: Manifest | None, epochs: int | None = None
    ) -> None:
        """Attach a checkpoint to a version, unless `files` is None as it has one already.

        If it ends a number of `epochs`, it is never cleaned up.
        """
        values = {"epochs": epochs} | ({"checkpoint": files} if files else {})
        with self._fenced() as db:
            db.execute(versions.update().filter_by(run_id=self._run.id, version=number), values)

    def newly_ended_epochs(self) -> int | None:
        """Return how many epochs have ended, if the last of them has no checkpoint yet."""
        with self._run.read() as db:
            saved = newest_version(db, self._run, versions.c.epochs.is_not(None)).epochs or 0
            ended = self._epochs_ended(db)
        return ended if ended > saved else None

    def clean_up(self, retention: Retention) -> None:
        """Delete the blobs of old versions, and of uploads that no row names.

        So the learner must have no upload under way.
        """
        # Listed before the fence is checked, so that a successor's uploads are not on the list.
        present = self._run.blobs.sizes()
        with self._fenced() as db:
            in_use = release_old_versions(db, self._run, retention, present)
        self._run.blobs.delete(present.keys() - in_use)

    @contextmanager
    def _fenced(self, *, wakes_samplers: bool = False) -> Iterator[Connection]:
        """A transaction under the run's lock, which only the run's present learner gets."""
        with self._run.change("sampler") if wakes_samplers else self._run.write() as db:
            if self._run.lock(db).learner_id != self._session.id:
                raise LeaseLostError(f"Another learner has taken over run {self._run.name}.")
            yield db

    def _load(self, db: Connection, ids: Sequence[int]) -> list[Group]:
        found = load_groups(db, ids)
        return with_teacher_scores(db, found) if self._has_teacher else found

    def _with_status(self, *statuses: str) -> sa.ColumnElement[bool]:
        """Match the groups that this queue trains on."""
        return in_training(self._run, *statuses)

    def _epochs_ended(self, db: Connection) -> int:
        """An epoch has ended once each of its tasks is trained on, or left out with a reason."""
        drawn = epochs_drawn(db, self._run)  # first, so that no group is drawn unseen in between
        untrained = self._with_status(*OPEN), groups.c.trained_count == 0
        oldest = db.scalar(sa.select(sa.func.min(groups.c.epoch)).where(*untrained))
        return drawn if oldest is None else min(drawn, int(oldest))

    def _has_too_few(self, db: Connection, done: int) -> bool:
        """Whether a count shows that the learner must wait. It asks after every scoring."""
        ready = sa.select(sa.func.count(), sa.func.min(groups.c.policy_step))
        count, oldest = db.execute(ready.where(self._with_status("ready"))).one()
        has_stale = oldest is not None and done - oldest > self._budget.max_staleness
        return count < self._budget.groups_per_step and not has_stale and self._more_tasks(db)

    def _more_tasks(self, db: Connection) -> bool:
        queued = any_group(db, in_training(self._run, "queued"))
        return queued or has_tasks_left(db, self._run, self._order)

    def _replace_empty(self) -> None:
        """Free the batch slots of the oldest groups with nothing to train on, for other tasks.

        Past the step's allowance such groups keep their slots, so that the step always comes.
        """
        with self._run.read() as db:
            step = newest_version(db, self._run).step + 1
            so_far = sa.select(sa.func.count()).where(replaced_in(self._run, step))
            allowance = max(0, self._budget.max_replaced - db.execute(so_far).scalar_one())
            empty = sa.select(groups.c.id).where(
                self._with_status("ready"), groups.c.reason.is_not(None)
            )
            ids = db.scalars(empty.order_by(*QUEUE_ORDER).limit(allowance)).all()
        if ids:
            with self._fenced(wakes_samplers=True) as db:
                replaced = groups.update().where(groups.c.id.in_(ids))
                db.execute(replaced.values(status="dropped", settled_step=step))

    def _drop_stale(self, ids: list[int]) -> None:
        """End groups that are too old, as only a resume with a tighter budget can leave them."""
        with self._fenced(wakes_samplers=True) as db:
            used = groups.c.id.in_(ids), groups.c.trained_count > 0
            db.execute(groups.update().where(*used).values(status="trained"))
            requeue_tasks(db, sa.and_(groups.c.id.in_(ids), groups.c.trained_count == 0), "stale")

    def _record_step(self, db: Connection, step: int, version: int, result: StepResult) -> None:
        values = asdict(result)
        group_ids, named = values.pop("group_ids"), values.pop("metrics")
        values["on_policy_gap"] = named.pop("on_policy_gap", None)
        # A resumed run may change these, and an audit has to know which held.
        named["limit/max_staleness"] = self._budget.max_staleness
        named["limit/max_trained_count"] = self._budget.max_trained_count
        rewards = describe_rollouts(db, self._run, step, group_ids)
        new = steps.insert().values(
            run_id=self._run.id,
            step=step,
            version=version,
            reward=rewards.get("reward"),
            config_id=newest_config(self._run),
            **values,
        )
        step_id = db.execute(new.returning(steps.c.id)).scalar_one()
        insert_rows(db, [uses.c.step_id, uses.c.group_id], [(step_id, i) for i in group_ids])
        rows = [(step_id, name, value) for name, value in (named | rewards).items()]
        insert_rows(db, [metrics.c.step_id, metrics.c.name, metrics.c.value], rows)

    def _count_uses(self, db: Connection, step: int, result: StepResult) -> None:
        batch = groups.update().where(groups.c.id.in_(result.group_ids))
        if result.skip_reason:
            reason = sa.func.coalesce(groups.c.reason, result.skip_reason)
            db.execute(batch.values(status="dropped", reason=reason))
            return
        empty = groups.c.reason.is_not(None)
        db.execute(batch.where(empty).values(status="dropped"))
        count = groups.c.trained_count + 1
        status = sa.case((count >= self._budget.max_trained_count, "trained"), else_="ready")
        db.execute(
            batch.where(~empty).values(status=status, trained_count=count, trained_step=step)
        )


def _why_empty(group: Group) -> str | None:
    """If every rollout of a group is left out, return the commonest reason."""
    reasons = [record.left_out for record in group.records]
    return max(reasons, key=reasons.count) if all(reasons) else None

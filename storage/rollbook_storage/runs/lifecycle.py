"""A run's status, and the driver that is in charge of it.

The run's row names its one driver, and `Lifecycle` is that driver's side of the store. Anyone else,
such as the API, can only ask for a change with `pause`, `resume` or `stop`. Workers and the driver
see the new status in the row, and act on it. A run that has ended goes on when a new driver takes
charge of it.
"""

import socket
import time
from dataclasses import dataclass

import psutil
import sqlalchemy as sa

from rollbook_core.errors import ConflictError, LeaseLostError, RunError
from rollbook_storage.db.columns import DbRow, JsonObject, Now
from rollbook_storage.db.schema import (
    HELD_OUT,
    OPEN,
    RUN_FINISHED,
    TRAINED_ON,
    UNSCORED,
    datasets,
    evals,
    groups,
    held_out,
    tasks,
    trajectories,
    versions,
    workers,
)
from rollbook_storage.queues.flat_tasks import STAYED_FLAT
from rollbook_storage.queues.leases import release_leases
from rollbook_storage.queues.tasks import CANCELLED, POSTED
from rollbook_storage.runs.configs import add_config
from rollbook_storage.runs.recovery import roll_back
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run
from rollbook_storage.weights.keeping import Retention, release_old_versions
from rollbook_storage.weights.versions import Version, is_unchecked, newest_version


@dataclass(frozen=True)
class PreviousState:
    """What a run was and had done before this driver."""

    status: str
    reason: str | None
    config: JsonObject
    identity: JsonObject
    step: int
    has_trajectories: bool


class Lifecycle:
    def __init__(self, session: WorkerSession) -> None:
        self.session, self.run = session, session.run

    def become_driver(self) -> PreviousState:
        """Become the run's one driver.

        If the run has another, wait until its lease runs out or its heartbeat shows that it lives.
        """
        first_expiry = None
        while (other := self._try_to_become_driver()) is not None:
            first_expiry = first_expiry or other.expires_at
            if other.expires_at > first_expiry:
                raise RunError(
                    f"Run {self.run.name} is already running, as process {other.pid} on "
                    f"{other.host}. Stop that one, or choose another run.name."
                )
            time.sleep(0.2)
        row = self.run.row()
        with self.run.read() as db:
            sampled = (
                sa.select(trajectories.c.id).join(groups).where(groups.c.run_id == self.run.id)
            )
            step = newest_version(db, self.run).step
            # A branch's first steps had theirs in its parent.
            has_trajectories = step > 0 or db.scalar(sampled.limit(1)) is not None
        return PreviousState(
            row.status, row.reason, row.config, row.identity, step, has_trajectories
        )

    def forget_tasks(self) -> None:
        """Remove the tasks of a run that has sampled nothing, so that it can start differently.

        Posted tasks stay, as no file would bring them back.
        """
        mine = datasets.c.run_id == self.run.id
        from_files = sa.select(datasets.c.id).where(mine, datasets.c.split != POSTED)
        theirs = sa.select(tasks.c.id).where(tasks.c.dataset_id.in_(from_files))
        with self.run.write() as db:
            db.execute(groups.delete().where(groups.c.task_id.in_(theirs)))
            db.execute(evals.delete().where(evals.c.run_id == self.run.id))
            db.execute(tasks.delete().where(tasks.c.dataset_id.in_(from_files)))
            db.execute(datasets.delete().where(datasets.c.id.in_(from_files)))
            db.execute(held_out.delete().where(held_out.c.run_id == self.run.id))
            db.execute(datasets.update().where(mine).values(screened=None))

    def record_config(self, config: JsonObject, identity: JsonObject) -> None:
        """Record the config of this start, and the identity that later starts may not change."""
        with self.run.write() as db:
            self.run.update(db, config=config, identity=identity)
            with_versions = config | {"versions": identity.get("versions", {})}
            add_config(db, self.run, with_versions, identity.get("reward_versions", {}))

    def roll_back(self) -> Version:
        with self.run.change() as db:
            self.run.lock(db)
            return roll_back(db, self.run)

    def set_status(self, status: str, reason: str | None = None) -> None:
        """It does nothing if another driver has taken over."""
        with self.run.change() as db:
            if self.run.lock(db).driver_id == self.session.id:
                self.run.update(db, status=status, reason=reason)

    def stop_reason(self) -> str | None:
        """Return why somebody else has asked the run to stop, if they have."""
        row = self.run.row()
        if row.driver_id != self.session.id:
            raise LeaseLostError(f"Another driver has taken over run {self.run.name}.")
        return (row.reason or "asked to stop") if row.status == "stopping" else None

    def live_roles(self) -> set[str]:
        live = workers.c.run_id == self.run.id, workers.c.expires_at > Now()
        with self.run.read() as db:
            return set(db.scalars(sa.select(workers.c.role).where(*live)))

    def has_sampling_left(self) -> bool:
        """Whether an evaluation is unfinished, or a version has not been checked by a sampler."""
        mine = groups.c.run_id == self.run.id
        evaluating = sa.exists().where(mine, groups.c.status.in_(UNSCORED), groups.c.eval_id > 0)
        unchecked = sa.exists().where(versions.c.run_id == self.run.id, is_unchecked())
        with self.run.read() as db:
            return bool(db.scalar(sa.select(sa.or_(evaluating, unchecked))))

    def close_unused_groups(self) -> None:
        """Give an end and a reason to the groups that the last step left waiting."""
        left = groups.update().where(groups.c.run_id == self.run.id, groups.c.status.in_(OPEN))
        with self.run.change() as db:
            db.execute(
                left.where(groups.c.trained_count > 0).values(status="trained", reason=RUN_FINISHED)
            )
            db.execute(
                left.values(
                    status="dropped", reason=RUN_FINISHED, worker_id=None, settled_step=None
                )
            )

    def reopen_unused_groups(self) -> None:
        """Undo `close_unused_groups` for a run that goes on after all."""
        has_rollouts = sa.exists().where(trajectories.c.group_id == groups.c.id)
        status = sa.case(
            (groups.c.trained_count > 0, "ready"),
            (groups.c.given, "scored"),
            (has_rollouts, "sampled"),
            else_="queued",
        )
        closed = groups.update().filter_by(run_id=self.run.id, reason=RUN_FINISHED)
        with self.run.change() as db:
            db.execute(closed.values(status=status, reason=None))

    def clean_up(self, retention: Retention) -> None:
        """Delete what the learner's last clean-up spared, as samplers were still using it.

        It does nothing if another driver has taken over.
        """
        present = self.run.blobs.sizes()  # first, so that no later learner's uploads are listed
        with self.run.write() as db:
            if self.run.lock(db).driver_id != self.session.id:
                return
            self.run.update(db, learner_id=None)  # one that has joined since may be uploading
            in_use = release_old_versions(db, self.run, retention, present)
        self.run.blobs.delete(present.keys() - in_use)

    def retry_skipped_tasks(self) -> None:
        """Put tasks that were too long back in the queue, for the epoch that they missed."""
        skipped = (
            tasks.c.run_id == self.run.id,
            tasks.c.skip_reason.not_in((CANCELLED, STAYED_FLAT, HELD_OUT, TRAINED_ON)),
        )
        missed = sa.case((tasks.c.epoch > 0, tasks.c.epoch - 1), else_=0)
        with self.run.change() as db:
            db.execute(tasks.update().where(*skipped).values(skip_reason=None, epoch=missed))

    def _try_to_become_driver(self) -> DbRow | None:
        """Return the driver that stands in the way, if any."""
        with self.run.change() as db:
            holder = workers.c.id == self.run.lock(db).driver_id
            other = db.execute(
                sa.select(workers).where(holder, workers.c.expires_at > Now())
            ).first()
            if other and not _is_known_dead(other):
                return other
            self.run.update(db, driver_id=self.session.id, learner_id=None)
            # The last driver's workers died with it, so their leases need not be waited out.
            theirs = workers.c.run_id == self.run.id, sa.or_(holder, workers.c.role != "driver")
            db.execute(workers.update().where(*theirs).values(expires_at=0))
            release_leases(db, self.run, sa.true(), lost=False)
        return None


def _is_known_dead(worker: DbRow) -> bool:
    if worker.host != socket.gethostname():
        return False
    try:
        return bool(psutil.Process(worker.pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def pause(run: Run) -> str:
    return _request_status(run, ("running",), "paused", None)


def resume(run: Run) -> str:
    return _request_status(run, ("paused",), "running", None)


def stop(run: Run, reason: str) -> str:
    return _request_status(run, ("running", "paused"), "stopping", reason, or_already="stopped")


def _request_status(
    run: Run, sources: tuple[str, ...], target: str, reason: str | None, or_already: str = ""
) -> str:
    """Return the run's status. Asking twice is no error, so that a request can be repeated."""
    with run.change() as db:
        if (status := str(run.lock(db).status)) in (target, or_already):
            return status
        if status not in sources:
            raise ConflictError(f"Run {run.name} is {status}, not {' or '.join(sources)}.")
        run.update(db, status=target, reason=reason)
    return target

"""The learner: gathers a batch from the store, trains on it and publishes the next version."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from rollbook_core.cores import busy
from rollbook_core.errors import RunError
from rollbook_core.settings import ModelSettings
from rollbook_learner.objectives.selection import judge, rollouts_to_resample
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.policy import Policy
from rollbook_learner.probes import Probes
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import NOT_FINITE, Outcome, StepInterruptedError, Trainer
from rollbook_storage import versions
from rollbook_storage.blobs import Manifest
from rollbook_storage.given import GivenQueue
from rollbook_storage.groups import Group
from rollbook_storage.pacing import Pace
from rollbook_storage.store import Run
from rollbook_storage.tasks import TaskOrder
from rollbook_storage.training import Publication, StepResult, TrainingQueue
from rollbook_storage.workers import Member


@dataclass(frozen=True)
class LearnerJob:
    model: ModelSettings
    objective: ObjectiveSettings
    settings: LearnerSettings
    seed: int
    order: TaskOrder
    pace: Pace
    group_size: int
    reference: ModelSettings | None = None
    eval_dataset_id: int | None = None
    given_dataset_id: int | None = None  # set: train on these stored groups, with sampling off
    has_samplers: bool = True


class Learner:
    def __init__(self, run: Run, job: LearnerJob) -> None:
        self._run, self._job, self._settings = run, job, job.settings
        self._skipped: list[str] = []
        self._probes = Probes(job.model, run.media.put)

    def run(self) -> str | None:
        """Train until the end, and return why the run ended; None if it was told to stop."""
        with Member(self._run, "learner") as self._member:
            self._start()
            try:
                while (ending := self._ending()) is None and (batch := self._gather()):
                    self._save_ended_epoch()
                    self._commit(batch, self._train(batch))
                self._save_ended_epoch()
            except StepInterruptedError:
                return None
            finally:
                self._checkpoint_if_whole()
            return ending or "the tasks are used up"

    def _start(self) -> None:
        job = self._job
        self._member.say("the model to load")
        self._queue = (
            TrainingQueue(self._member, job.pace, job.order)
            if job.given_dataset_id is None
            else GivenQueue(self._member, job.pace, job.order, job.given_dataset_id)
        )
        self._version = self._queue.take_over()
        with versions.scratch_folder(self._run) as folder:
            self._run.blobs.get_folder(self._version.checkpoint or {}, folder)
            saved = folder if self._version.checkpoint else None
            self._policy = Policy(
                job.model,
                job.settings,
                job.seed,
                reference=job.reference,
                checkpoint=saved,
                read=self._run.media.get,
            )
        self._trainer = Trainer(self._policy, job.objective, job.settings, self._member.should_stop)
        self._queue.clean_up(job.settings.save_total_limit)
        self._committed_updates = 0
        self._step_began = time.monotonic()

    def _ending(self) -> str | None:
        if self._version.step >= self._settings.max_steps:
            return "reached learner.max_steps"
        if len(self._skipped) < self._settings.max_skipped_steps:
            return None
        streak = f"{len(self._skipped)} steps in a row"
        if NOT_FINITE in self._skipped:
            raise RunError(
                f"The loss or its gradient was not finite, and {streak} were skipped. "
                "Lower learner.learning_rate, or check a custom loss and the rewards' scale."
            )
        return f"{streak} had nothing to train on: rollouts of a task no longer differ in reward"

    def _gather(self) -> list[Group]:
        """Wait for the next batch. It is empty once the tasks are used up."""
        while not self._member.should_stop():
            if self._judge_scored():
                continue
            if (batch := self._queue.next_batch()) is not None:
                self._member.say(None)
                return sorted(batch, key=lambda group: (group.epoch, group.position))
            self._member.wait("scored groups")
        raise StepInterruptedError

    def _judge_scored(self) -> bool:
        job, scored = self._job, self._queue.scored_groups()
        missing = {}
        if job.objective.resample_error_records:
            missing = {g.id: n for g in scored if (n := rollouts_to_resample(g, job.group_size))}
        if missing:
            self._queue.resample(missing)
        whole = [group for group in scored if group.id not in missing]
        if judged := [judge(g, job.objective, job.seed, self._trainer.max_tokens) for g in whole]:
            self._queue.settle(judged)
        return bool(scored)

    def _train(self, batch: list[Group]) -> Outcome:
        used = {
            v for group in batch for record in group.records for v in record.trajectory.versions
        }
        done = self._version.step
        ages = {v: done - step for v, step in versions.steps_behind(self._run, used).items()}
        self._train_began = time.monotonic()
        with busy():
            outcome = self._trainer.train(batch, done, ages)
        self._skipped = [*self._skipped, outcome.skip_reason] if outcome.skip_reason else []
        return outcome

    def _commit(self, batch: list[Group], outcome: Outcome) -> None:
        trained = time.monotonic()
        publication = self._publish(batch, self._version.step + 1)
        now = time.monotonic()
        timing = {
            "seconds/wait": self._train_began - self._step_began,
            "seconds/train": trained - self._train_began,
            "seconds/publish": now - trained,
        }
        result = StepResult(
            [group.id for group in batch],
            outcome.loss,
            outcome.trained_tokens,
            outcome.max_staleness,
            now - self._step_began,
            outcome.skip_reason,
            outcome.metrics | timing,
        )
        self._step_began = now
        self._version = self._queue.commit(result, publication)
        self._committed_updates = self._policy.updates
        self._queue.clean_up(self._settings.save_total_limit)

    def _publish(self, batch: list[Group], step: int) -> Publication:
        """Store the weights' blobs. Nobody sees them before the step commits."""
        settings, job = self._settings, self._job
        is_last = step == settings.max_steps
        evaluates = is_last or bool(settings.eval_steps and step % settings.eval_steps == 0)
        with busy():
            first = batch[0].records[0].trajectory
            probe = self._trainer.probe(*self._probes.choose(first)) if job.has_samplers else None
        saves = is_last or step % settings.save_steps == 0
        return Publication(
            self._policy.kind,
            self._upload(self._policy.save_weights),
            probe,
            self._upload(self._policy.save_checkpoint) if saves else None,
            job.eval_dataset_id if evaluates else None,
        )

    def _save_ended_epoch(self) -> None:
        version = self._version
        wanted = self._settings.save_each_epoch and version.step
        if wanted and (epochs := self._queue.newly_ended_epochs()):
            checkpoint = version.checkpoint or self._upload(self._policy.save_checkpoint)
            self._queue.add_checkpoint(version.number, checkpoint, epochs)
            self._version = replace(version, checkpoint=checkpoint, epochs=epochs)

    def _checkpoint_if_whole(self) -> None:
        """Keep the last committed step, unless the weights have moved on from it."""
        version, is_whole = self._version, self._policy.updates == self._committed_updates
        if version.step and not version.checkpoint and is_whole:
            self._member.say("its checkpoint to be stored")
            self._queue.add_checkpoint(version.number, self._upload(self._policy.save_checkpoint))
            self._queue.clean_up(self._settings.save_total_limit)

    def _upload(self, save: Callable[[Path], None]) -> Manifest:
        with versions.scratch_folder(self._run) as folder:
            save(folder)
            return self._run.blobs.put_folder(folder)

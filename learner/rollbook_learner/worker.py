"""The learner: gathers a batch from the store, trains on it and publishes the next version."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

from rollbook_core.errors import RunError
from rollbook_core.types import Probe
from rollbook_learner.job import LearnerJob
from rollbook_learner.objectives.selection import assign_advantages, rollouts_to_resample
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.probes import Probes
from rollbook_learner.rank import AllRanks, Rank
from rollbook_learner.trainer import NOT_FINITE, StepInterruptedError, StepOutcome
from rollbook_storage.blobs import Manifest
from rollbook_storage.queues.groups import Group
from rollbook_storage.queues.offline import OfflineQueue
from rollbook_storage.queues.training import Publication, StepResult, TrainingQueue
from rollbook_storage.runs.turns import Turns
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run
from rollbook_storage.weights import versions
from rollbook_storage.weights.transport import Sent


class Learner:
    """The only rank, or the one that leads."""

    def __init__(self, run: Run, job: LearnerJob, ranks: Ranks) -> None:
        self._run, self._job, self._settings, self._ranks = run, job, job.settings, ranks
        self._skipped: list[str] = []
        self._weight_bytes = 0  # of a whole version, which is the first that a learner sends
        self._probes = Probes(
            job.model, run.media.put, always_a_picture=job.trainer_class.always_probes_a_picture
        )

    def run(self) -> str | None:
        """Train until the end, and return why the run ended; None if it was told to stop."""
        with WorkerSession(self._run, "learner") as self._session:
            try:
                self._start()
            except StepInterruptedError:
                self._all_ranks.leave()
                return None
            try:
                while (ending := self._ending()) is None and (batch := self._gather()):
                    self._save_ended_epoch()
                    with self._turn():
                        self._commit(batch, self._train(batch))
                self._save_ended_epoch()
            except StepInterruptedError:
                return None
            finally:
                self._finish()
            return ending or "the tasks are used up"

    def _start(self) -> None:
        job = self._job
        has_teacher = job.objective.algorithm.teaching() is not None
        self._queue = (
            TrainingQueue(self._session, job.staleness_budget, job.order, has_teacher=has_teacher)
            if job.offline_dataset_id is None
            else OfflineQueue(
                self._session, job.staleness_budget, job.order, job.offline_dataset_id
            )
        )
        self._version = self._queue.take_over()
        self._saved_step = self._version.step
        self._rank = Rank(self._session, job, self._ranks)
        self._all_ranks = AllRanks(self._rank, self._ranks)
        with self._turn():
            self._all_ranks.load(self._version.checkpoint)
        self._uploads, self._is_tidy = self._rank.uploads, False
        self._publishing = self._checkpointing = self._uploads.versions.submit(self._clean_up)
        self._committed_updates = 0
        self._step_began, self._seconds_paused = time.monotonic(), 0.0

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Have the GPU alone, if the samplers take turns on it. A failure keeps it to the end."""
        if self._job.turn_times is None:
            yield
            return
        with Turns(self._session, "learner", self._job.turn_times) as turns:
            if not turns.take():
                raise StepInterruptedError
            yield
            self._all_ranks.free_memory()
            turns.give_back()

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
        while not self._session.should_stop():
            for upload in (self._publishing, self._checkpointing):
                if upload.done():
                    upload.result()
            if self._session.is_paused():
                began = time.monotonic()
                self._session.wait("the run to be resumed")
                self._seconds_paused += time.monotonic() - began
                continue
            if self._assign_advantages():
                continue
            if (batch := self._queue.next_batch()) is not None:
                self._session.set_waiting_for(None)
                return sorted(batch, key=lambda group: (group.epoch, group.position))
            self._session.wait("scored groups")
        raise StepInterruptedError

    def _assign_advantages(self) -> bool:
        job = self._job
        weights = job.reward_weights if job.objective.algorithm.reads_terms else None
        scored = self._queue.scored_groups(weights)
        missing = {}
        if job.objective.resample_error_records:
            missing = {g.id: n for g in scored if (n := rollouts_to_resample(g, job.group_size))}
        if missing:
            self._queue.resample(missing)
        longest = self._rank.trainer.max_tokens
        whole = [group for group in scored if group.id not in missing]
        if ready := [assign_advantages(g, job.objective, job.seed, longest) for g in whole]:
            self._queue.store_advantages(ready)
        return bool(scored)

    def _train(self, batch: list[Group]) -> StepOutcome:
        used = {
            v for group in batch for record in group.records for v in record.trajectory.versions
        }
        done = self._version.step
        ages = {v: done - step for v, step in versions.steps_behind(self._run, used).items()}
        self._train_began = time.monotonic()
        outcome = self._all_ranks.train_step(batch, step=done, ages=ages)
        self._skipped = [*self._skipped, outcome.skip_reason] if outcome.skip_reason else []
        return outcome

    def _commit(self, batch: list[Group], outcome: StepOutcome) -> None:
        """Count the step, and have its weights stored while the next one is trained."""
        step, trained = self._version.step + 1, time.monotonic()
        self._publishing.result()
        if saves := self._saves(step):
            self._settle()
        probe = None
        if self._job.has_samplers:
            probe = self._all_ranks.probe(*self._probes.choose(batch[0].records[0].trajectory))
        weights = self._all_ranks.send_version()
        checkpoint = self._all_ranks.send_checkpoint() if saves else None
        result = self._result(batch, outcome, trained)
        self._version = version = self._queue.commit(result, self._rank.policy.kind)
        self._committed_updates, self._is_tidy = self._rank.policy.updates, False
        # Clean-up would take the blobs of a checkpoint that is on its way for rubbish.
        cleans = not saves and self._checkpointing.done()
        self._publishing = self._uploads.versions.submit(
            self._publish, version, probe, weights, cleans
        )
        if checkpoint:
            self._saved_step = step
            self._checkpointing = self._uploads.checkpoints.submit(
                self._attach, version, checkpoint, self._publishing
            )

    def _saves(self, step: int) -> bool:
        settings = self._settings
        if step == settings.max_steps or step % settings.save_steps == 0:
            return True
        return "save_steps" not in settings.model_fields_set and (
            self._job.retention.wants_extra_checkpoint(
                step, self._weight_bytes, is_evaluated=self._evaluates(step)
            )
        )

    def _evaluates(self, step: int) -> bool:
        every = self._settings.eval_steps
        return step == self._settings.max_steps or (every is not None and step % every == 0)

    def _result(self, batch: list[Group], outcome: StepOutcome, trained: float) -> StepResult:
        began, self._step_began = self._step_began, time.monotonic()
        gap, policy = self._rank.trainer.max_logprob_gap, self._rank.policy
        held, policy.seconds_held = policy.seconds_held, 0.0
        paused, self._seconds_paused = self._seconds_paused, 0.0
        timing = {
            "seconds/wait": self._train_began - began - paused,
            "seconds/train": trained - self._train_began - held,
            "seconds/publish": self._step_began - trained + held,
        }
        if paused:
            timing["seconds/paused"] = paused
        return StepResult(
            [group.id for group in batch],
            outcome.loss,
            outcome.trained_tokens,
            outcome.max_staleness,
            self._step_began - began,
            outcome.skip_reason,
            outcome.metrics | timing | {"limit/max_logprob_gap": gap},
        )

    def _publish(
        self, version: versions.Version, probe: Probe | None, weights: Future[Sent], cleans: bool
    ) -> None:
        sent = weights.result()
        self._weight_bytes = max(self._weight_bytes, sent.uploaded_bytes)
        eval_dataset_ids = self._job.eval_dataset_ids if self._evaluates(version.step) else ()
        publication = Publication(sent.manifest, sent.uploaded_bytes, probe, eval_dataset_ids)
        self._queue.publish(version.number, publication)
        if cleans:
            self._clean_up()

    def _attach(
        self, version: versions.Version, checkpoint: Future[Manifest], published: Future[None]
    ) -> None:
        published.result()  # a run that goes back to a checkpoint samples from its version
        self._queue.add_checkpoint(version.number, checkpoint.result())

    def _clean_up(self) -> None:
        self._queue.clean_up(self._job.retention)
        self._is_tidy = True

    def _settle(self) -> None:
        """Wait for every upload, and do any clean-up that they have put off."""
        self._publishing.result()
        self._checkpointing.result()
        if not self._is_tidy:
            self._clean_up()

    def _save_ended_epoch(self) -> None:
        wanted = self._settings.save_each_epoch and self._version.step
        if wanted and (epochs := self._queue.newly_ended_epochs()):
            self._version = replace(self._version, epochs=epochs)
            self._checkpoint()

    def _finish(self) -> None:
        """Keep the last committed step, unless the weights have moved on from it."""
        if not self._checkpointing.done():
            self._session.set_waiting_for("its checkpoint to be stored")
        self._settle()
        if not self._all_ranks.in_lockstep:
            return
        is_whole = self._rank.policy.updates == self._committed_updates
        if self._saved_step != self._version.step and is_whole:
            self._session.set_waiting_for("its checkpoint to be stored")
            self._checkpoint()
            self._clean_up()
        self._all_ranks.leave()

    def _checkpoint(self) -> None:
        self._settle()
        version, files = self._version, None
        if self._saved_step != version.step:
            files = self._all_ranks.send_checkpoint().result()
        self._queue.add_checkpoint(version.number, files, version.epochs)
        self._saved_step = version.step

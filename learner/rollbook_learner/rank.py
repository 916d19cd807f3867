"""What every rank of the learner does. Rank 0 decides when, and the others follow its orders."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rollbook_core.cpu_sharing import busy
from rollbook_core.errors import StoreError, first_line
from rollbook_core.types import Ids, MediaItem, Probe
from rollbook_learner.job import LearnerJob
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.policy import Policy
from rollbook_learner.trainer import Outcome, StepInterruptedError, Trainer
from rollbook_storage.blobs import Manifest
from rollbook_storage.queues.groups import Group
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run
from rollbook_storage.weights.versions import scratch_folder


class Rank:
    def __init__(self, member: WorkerSession, job: LearnerJob, ranks: Ranks) -> None:
        self._session, self._run, self._job, self._ranks = member, member.run, job, ranks
        self.background = ThreadPoolExecutor(1, "publisher")
        self.in_step = True  # false once the ranks may be at different points

    def order(self, name: str, *arguments: Any) -> Any:
        """Call one of these methods on every rank, and return the leader's result."""
        self.in_step = self._ranks.size == 1
        self._ranks.broadcast_object((name, arguments))
        try:
            result = getattr(self, name)(*arguments)
        except StepInterruptedError:
            self.in_step = True
            raise
        self.in_step = True
        return result

    def follow(self) -> None:
        name, arguments = "", ()
        while name != "leave":
            name, arguments = self._ranks.broadcast_object((name, arguments))
            with suppress(StepInterruptedError):
                getattr(self, name)(*arguments)

    def load(self, checkpoint: Manifest | None) -> None:
        job = self._job
        self._session.say("the model to load")
        make_policy, make_trainer = _makers(job)
        with self._fetched(checkpoint or {}) as folder, busy():
            self.policy = make_policy(
                job.model,
                job.settings,
                job.seed,
                reference=job.reference,
                checkpoint=folder if checkpoint else None,
                read=self._run.media.get,
                ranks=self._ranks,
            )
        should_stop = self._session.should_stop
        self.trainer = make_trainer(self.policy, job.objective, job.settings, should_stop)
        self._session.say(None)

    def train(self, batch: Sequence[Group], done: int, ages: Mapping[int, int]) -> Outcome:
        with busy():
            return self.trainer.train(batch, done, ages)

    def probe(self, tokens: Ids, pictures: tuple[MediaItem, ...]) -> Probe:
        with busy():
            return self.trainer.probe(tokens, pictures)

    def save_weights(self) -> Future[Manifest]:
        return self._save(self.policy.save_weights)

    def save_checkpoint(self) -> Future[Manifest]:
        return self._save(self.policy.save_checkpoint)

    def leave(self) -> None:
        self.background.shutdown()
        self._ranks.all_gather_object(None)

    def _save(self, write: Callable[[Path], None]) -> Future[Manifest]:
        """Write this rank's files now, and store them while training goes on."""
        with ExitStack() as stack:
            try:
                write(folder := stack.enter_context(scratch_folder(self._run)))
            except (OSError, SafetensorError) as error:
                raise StoreError(
                    f"Cannot write weights under {self._run.scratch} or the temporary folder: "
                    f"{first_line(error)}. Make room; the same command resumes the run."
                ) from error
            return self.background.submit(self._upload, folder, stack.pop_all())

    def _upload(self, folder: Path, cleaning: ExitStack) -> Manifest:
        own: Manifest | StoreError
        with cleaning:
            try:
                own = self._run.blobs.put_folder(folder)
            except StoreError as error:
                own = error
            except Exception as error:  # noqa: BLE001 - the other ranks wait for an answer
                own = StoreError(f"Cannot store the weights in {folder}: {error!r}")
        manifest: Manifest = {}
        for files in self._ranks.all_gather_object(own, in_background=True):
            if isinstance(files, StoreError):
                raise files
            manifest |= files
        return manifest

    @contextmanager
    def _fetched(self, manifest: Manifest) -> Iterator[Path]:
        """The ranks of a node fetch one copy between them."""
        ranks = self._ranks
        with scratch_folder(self._run) as own:
            folder = next(filter(Path.is_dir, ranks.all_gather_object(own)))
            sharing = [
                rank for rank, its in enumerate(ranks.all_gather_object(folder)) if its == folder
            ]
            names = sorted(manifest)[sharing.index(ranks.index) :: len(sharing)]
            self._run.blobs.get_folder({name: manifest[name] for name in names}, folder)
            ranks.all_gather_object(None)
            yield folder
            ranks.all_gather_object(None)


def _makers(job: LearnerJob) -> tuple[type[Policy], Callable[..., Trainer]]:
    if job.model.glimpse is None:
        return Policy, Trainer
    from rollbook_glimpse.training.policy import GlimpsePolicy
    from rollbook_glimpse.training.trainer import GlimpseTrainer

    return GlimpsePolicy, partial(
        GlimpseTrainer, seed=job.seed, template_kwargs=job.template_kwargs
    )


class Follower:
    """A rank other than 0. It writes nothing to the store but its heartbeat and its files."""

    def __init__(self, run: Run, job: LearnerJob, ranks: Ranks) -> None:
        self._run, self._job, self._ranks = run, job, ranks

    def run(self) -> None:
        with WorkerSession(self._run, "learner") as member:
            Rank(member, self._job, self._ranks).follow()

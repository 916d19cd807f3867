"""What every rank of the learner does. Rank 0 decides when, and the others follow.

`Rank` is one process's part. The leader calls it through `AllRanks`, which first broadcasts the
call, so that every rank enters the same collectives in the same order.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from safetensors import SafetensorError

from rollbook_core.cpu_sharing import busy
from rollbook_core.errors import StoreError, first_line
from rollbook_core.types import Ids, MediaItem, Probe
from rollbook_learner.job import LearnerJob
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.trainer import StepInterruptedError, StepOutcome
from rollbook_storage.blobs import Manifest
from rollbook_storage.queues.groups import Group
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run
from rollbook_storage.weights import transport
from rollbook_storage.weights.versions import scratch_folder

P = ParamSpec("P")
T = TypeVar("T")


class Rank:
    def __init__(self, session: WorkerSession, job: LearnerJob, ranks: Ranks) -> None:
        self._session, self._run, self._job, self._ranks = session, session.run, job, ranks
        self._transport = transport.for_publishing(self._run.blobs)
        self.background = ThreadPoolExecutor(1, "publisher")

    def load(self, checkpoint: Manifest | None) -> None:
        self._session.set_waiting_for("the model to load")
        with self._fetched(checkpoint or {}) as folder, busy():
            self.trainer = self._job.trainer_class.load(
                self._job,
                checkpoint=folder if checkpoint else None,
                read=self._run.media.get,
                ranks=self._ranks,
                should_stop=self._session.should_stop,
            )
        self.policy = self.trainer.policy
        self._session.set_waiting_for(None)

    def train_step(self, batch: Sequence[Group], step: int, ages: Mapping[int, int]) -> StepOutcome:
        with busy():
            return self.trainer.train_step(batch, step, ages)

    def probe(self, tokens: Ids, pictures: tuple[MediaItem, ...]) -> Probe:
        with busy():
            return self.trainer.probe(tokens, pictures)

    def save_weights(self) -> Future[Manifest]:
        return self._save(self.policy.save_weights, self._transport.send)

    def save_checkpoint(self) -> Future[Manifest]:
        return self._save(self.policy.save_checkpoint, self._run.blobs.put_folder)

    def leave(self) -> None:
        self.background.shutdown()
        self._ranks.all_gather_object(None)

    def _save(
        self, write: Callable[[Path], None], store: Callable[[Path], Manifest]
    ) -> Future[Manifest]:
        """Write this rank's files now, and store them while training goes on."""
        with ExitStack() as stack:
            try:
                write(folder := stack.enter_context(scratch_folder(self._run)))
            except (OSError, SafetensorError) as error:
                raise StoreError(
                    f"Cannot write weights under {self._run.scratch} or the temporary folder: "
                    f"{first_line(error)}. Make room; the same command resumes the run."
                ) from error
            return self.background.submit(self._upload, store, folder, stack.pop_all())

    def _upload(
        self, store: Callable[[Path], Manifest], folder: Path, cleanup: ExitStack
    ) -> Manifest:
        own: Manifest | StoreError
        with cleanup:
            try:
                own = store(folder)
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
            folders = ranks.all_gather_object(folder)
            sharing = [rank for rank, its in enumerate(folders) if its == folder]
            names = sorted(manifest)[sharing.index(ranks.index) :: len(sharing)]
            self._run.blobs.get_folder({name: manifest[name] for name in names}, folder)
            ranks.all_gather_object(None)
            yield folder
            ranks.all_gather_object(None)


class AllRanks:
    """The leader's handle on every rank. Each method returns the leader's own result."""

    def __init__(self, leader: Rank, ranks: Ranks) -> None:
        self._leader, self._ranks = leader, ranks
        self.in_lockstep = True  # false once a call has failed, perhaps on some ranks only

    def load(self, checkpoint: Manifest | None) -> None:
        self._call(Rank.load, checkpoint)

    def train_step(
        self, batch: Sequence[Group], *, step: int, ages: Mapping[int, int]
    ) -> StepOutcome:
        return self._call(Rank.train_step, batch, step, ages)

    def probe(self, tokens: Ids, pictures: tuple[MediaItem, ...]) -> Probe:
        return self._call(Rank.probe, tokens, pictures)

    def save_weights(self) -> Future[Manifest]:
        return self._call(Rank.save_weights)

    def save_checkpoint(self) -> Future[Manifest]:
        return self._call(Rank.save_checkpoint)

    def leave(self) -> None:
        self._call(Rank.leave)

    def _call(
        self, method: Callable[Concatenate[Rank, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        self.in_lockstep = self._ranks.size == 1
        self._ranks.broadcast_object((method, args, kwargs))
        try:
            result = method(self._leader, *args, **kwargs)
        except StepInterruptedError:  # which every rank raises at the same point
            self.in_lockstep = True
            raise
        self.in_lockstep = True
        return result


class Follower:
    """A rank other than 0. It writes nothing to the store but its heartbeat and its files."""

    def __init__(self, run: Run, job: LearnerJob, ranks: Ranks) -> None:
        self._run, self._job, self._ranks = run, job, ranks

    def run(self) -> None:
        with WorkerSession(self._run, "learner") as session:
            rank, method = Rank(session, self._job, self._ranks), None
            while method is not Rank.leave:
                method, args, kwargs = self._ranks.receive_object()
                with suppress(StepInterruptedError):
                    method(rank, *args, **kwargs)

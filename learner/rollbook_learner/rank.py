"""What every rank of the learner does. Rank 0 decides when, and the others follow.

`Rank` is one process's part. The leader calls it through `AllRanks`, which first broadcasts the
call, so that every rank enters the same collectives in the same order.
"""

import gc
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import torch

from rollbook_core.cpu_sharing import busy
from rollbook_core.errors import StoreError
from rollbook_core.types import Ids, MediaItem, Probe
from rollbook_learner.job import LearnerJob
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.trainer import StepInterruptedError, StepOutcome
from rollbook_learner.uploads import Uploads
from rollbook_storage.blobs import Manifest
from rollbook_storage.queues.groups import Group
from rollbook_storage.runs.configs import has_changed_precision
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run
from rollbook_storage.weights.transport import Sent
from rollbook_storage.weights.versions import scratch_folder

P = ParamSpec("P")
T = TypeVar("T")


class Rank:
    def __init__(self, session: WorkerSession, job: LearnerJob, ranks: Ranks) -> None:
        self._session, self._run, self._job, self._ranks = session, session.run, job, ranks
        self.uploads = Uploads(self._run, ranks)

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
        self.trainer.inherits_rounding = has_changed_precision(self._run)
        self._session.set_waiting_for(None)

    def train_step(self, batch: Sequence[Group], step: int, ages: Mapping[int, int]) -> StepOutcome:
        with busy():
            return self.trainer.train_step(batch, step, ages)

    def probe(self, tokens: Ids, pictures: tuple[MediaItem, ...]) -> Probe:
        with busy():
            return self.trainer.probe(tokens, pictures)

    def send_version(self) -> Future[Sent]:
        return self.uploads.send_version(self.policy)

    def send_checkpoint(self) -> Future[Manifest]:
        return self.uploads.send_checkpoint(self.policy)

    def free_memory(self) -> None:
        """Hand the GPU's cached blocks back, and return once every rank has."""
        if torch.cuda.is_available():
            gc.collect()
            torch.cuda.empty_cache()
        self._ranks.all_gather_object(None)

    def leave(self) -> None:
        self.uploads.close()
        self._ranks.all_gather_object(None)

    @contextmanager
    def _fetched(self, manifest: Manifest) -> Iterator[Path]:
        """The ranks of a node fetch one copy between them."""
        ranks, host, failure = self._ranks, socket.gethostname(), None
        with scratch_folder(self._run) as own:
            # Over a network file system, another node's new files may not be listed for a while.
            offered = ranks.all_gather_object((host, own))
            folder = next(its for where, its in offered if where == host and its.is_dir())
            folders = ranks.all_gather_object(folder)
            sharing = [rank for rank, its in enumerate(folders) if its == folder]
            names = sorted(manifest)[sharing.index(ranks.index) :: len(sharing)]
            try:
                self._run.blobs.get_folder({name: manifest[name] for name in names}, folder)
            except StoreError as error:
                failure = error
            # Were the folder deleted under another rank, it would report a good blob as missing.
            if first := next(filter(None, ranks.all_gather_object(failure)), None):
                raise first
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

    def send_version(self) -> Future[Sent]:
        return self._call(Rank.send_version)

    def send_checkpoint(self) -> Future[Manifest]:
        return self._call(Rank.send_checkpoint)

    def free_memory(self) -> None:
        self._call(Rank.free_memory)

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

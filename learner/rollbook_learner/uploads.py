"""Storing a rank's part of versions and checkpoints while training goes on.

Weights change only in the optimizer's step. So they are read in the background during the next
forward and backward passes, and that step waits only if the reading has not ended by then.
Versions and checkpoints each have a thread, so that samplers never wait for a checkpoint.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from safetensors import SafetensorError

from rollbook_core.errors import StoreError, first_line
from rollbook_learner.parallel.mesh import Ranks, Thread
from rollbook_learner.policy import Policy
from rollbook_storage.blobs import Manifest
from rollbook_storage.store import Run
from rollbook_storage.weights import registry
from rollbook_storage.weights.transport import Outgoing, Sent
from rollbook_storage.weights.versions import scratch_folder

T = TypeVar("T")


class Uploads:
    """Every rank makes the same calls. The results cover all ranks."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._run, self._ranks = run, ranks
        self._transport = registry.for_publishing(run.blobs)
        self.versions = ThreadPoolExecutor(1, "versions")
        self.checkpoints = ThreadPoolExecutor(1, "checkpoints")

    def send_version(self, policy: Policy) -> Future[Sent]:
        with ExitStack() as stack, self._explaining_errors():
            folder = stack.enter_context(scratch_folder(self._run))
            shards = policy.begin_weights(folder)
            outgoing = Outgoing(self._ranks.index, folder, shards, policy.engine.dtype)
            read = partial(self._transport.read, outgoing)
            reports = self.versions.submit(self._on_every_rank, "versions", read)
            policy.hold_still_until(reports)
            return self.versions.submit(self._send, outgoing, reports, stack.pop_all())

    def send_checkpoint(self, policy: Policy) -> Future[Manifest]:
        with ExitStack() as stack, self._explaining_errors():
            folder = stack.enter_context(scratch_folder(self._run))
            write = policy.begin_checkpoint(folder)
            written = self.checkpoints.submit(self._on_every_rank, "checkpoints", write)
            policy.hold_still_until(written)
            put = partial(self._run.blobs.put_folder, folder)
            return self.checkpoints.submit(self._put, put, written, stack.pop_all())

    def close(self) -> None:
        self.versions.shutdown()
        self.checkpoints.shutdown()

    def _send(self, outgoing: Outgoing, reports: Future[list[Any]], cleanup: ExitStack) -> Sent:
        with cleanup:
            send = partial(self._transport.send, outgoing, reports.result())
            parts = self._on_every_rank("versions", send)
        manifest = _joined([part.manifest for part in parts])
        return Sent(manifest, sum(part.uploaded_bytes for part in parts))

    def _put(
        self, put: Callable[[], Manifest], written: Future[list[None]], cleanup: ExitStack
    ) -> Manifest:
        with cleanup:
            written.result()
            return _joined(self._on_every_rank("checkpoints", put))

    def _on_every_rank(self, thread: Thread, work: Callable[[], T]) -> list[T]:
        """Return all ranks' results. If one fails, all raise its error."""
        own: T | StoreError
        try:
            with self._explaining_errors():
                own = work()
        except StoreError as error:
            own = error
        except Exception as error:  # noqa: BLE001 - the other ranks wait for an answer
            own = StoreError(f"Cannot store the weights: {error!r}")
        results = []
        for result in self._ranks.all_gather_object(own, thread):
            if isinstance(result, StoreError):
                raise result
            results.append(result)
        return results

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise StoreError(
                f"Cannot write weights under {self._run.scratch} or the temporary folder: "
                f"{first_line(error)}. Make room; the same command resumes the run."
            ) from error


def _joined(manifests: list[Manifest]) -> Manifest:
    return {name: digest for manifest in manifests for name, digest in manifest.items()}

"""A learner's versions on their way to an engine, through real blobs but with no database."""

from pathlib import Path
from tempfile import mkdtemp

from rollbook_core.types import Weights
from rollbook_learner.policy import Policy
from rollbook_storage.blobs import Blobs, Manifest, open_backend
from rollbook_storage.weights import registry
from rollbook_storage.weights.transport import Held, Outgoing, Sent


class Channel:
    """One rank that publishes to a folder of blobs, and whoever receives from it."""

    def __init__(self, root: Path) -> None:
        self.root, self.sent = root, list[Sent]()
        self.blobs = Blobs(open_backend(str(root / "blobs")), "run")
        self._transport = registry.for_publishing(self.blobs)

    def publish(self, policy: Policy) -> Manifest:
        folder = Path(mkdtemp(dir=self.root))
        outgoing = Outgoing(0, folder, policy.begin_weights(folder), policy.engine.dtype)
        self.sent.append(self._transport.send(outgoing, [self._transport.read(outgoing)]))
        self._kind = policy.kind
        return self.sent[-1].manifest

    def receive(self, manifest: Manifest, held: Held | None = None) -> Weights:
        folder = Path(mkdtemp(dir=self.root))
        is_patch = registry.receive(self.blobs, manifest, folder, held)
        return Weights("patch" if is_patch else self._kind, folder)

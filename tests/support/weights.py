"""The learner's files as tests want them: whole tensors, model folders, and published chains."""

from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp

import torch

from rollbook_core.types import Weights
from rollbook_core.weights.checksums import bits
from rollbook_core.weights.model_files import ModelFiles
from rollbook_core.weights.shards import ShardFiles
from rollbook_storage.blobs import Blobs, open_backend
from rollbook_storage.weights import registry
from rollbook_storage.weights.transport import Outgoing


def read_tensors(folder, stem=""):
    files = ShardFiles(Path(folder), stem)
    return dict(files.read(files.names))


def save_as_model(policy, folder):
    """Write a fully trained policy as Transformers reads it."""
    policy.save_weights(folder)
    base = ModelFiles(Path(policy.settings.name), policy.settings, policy.engine.dtype)
    base.save_trained(ShardFiles(folder), folder)
    for file in folder.glob("shards-*"):
        file.unlink()
    return folder


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert ours[name].dtype == values.dtype, name
        assert torch.equal(bits(ours[name]), bits(values)), name


@dataclass
class Channel:
    """One rank that publishes to a folder of blobs, and whoever receives from it."""

    root: Path
    sent: list = field(default_factory=list)

    def __post_init__(self):
        self.blobs = Blobs(open_backend(str(self.root / "blobs")), "run")
        self._transport = registry.for_publishing(self.blobs)

    def publish(self, policy):
        folder = Path(mkdtemp(dir=self.root))
        outgoing = Outgoing(0, folder, policy.begin_weights(folder), policy.engine.dtype)
        self.sent.append(self._transport.send(outgoing, [self._transport.read(outgoing)]))
        self._kind = policy.kind
        return self.sent[-1].manifest

    def receive(self, manifest, held=None):
        folder = Path(mkdtemp(dir=self.root))
        is_patch = registry.receive(self.blobs, manifest, folder, held)
        return Weights("patch" if is_patch else self._kind, folder)

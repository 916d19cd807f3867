"""How a version's weights travel from the learner to whoever loads them.

Torch is imported only once there are tensors to handle, as every command imports this.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from rollbook_storage.blobs import Blobs, Manifest

if TYPE_CHECKING:
    import torch

    from rollbook_core.weights.shards import Shard

WEIGHTS = "weights"  # the folder of a checkpoint that has the model or the adapter


@dataclass(frozen=True)
class Outgoing:
    """One rank's part of the next version."""

    rank: int
    folder: Path  # with the files that are written already, such as a config or an adapter
    shards: Sequence["Shard"]  # the live weights; none if only an adapter is trained
    dtype: "torch.dtype"  # in which samplers run them


@dataclass(frozen=True)
class Sent:
    manifest: Manifest
    uploaded_bytes: int


@dataclass(frozen=True)
class Held:
    """The version that the receiver already has."""

    manifest: Manifest
    # Where it was received whole, if the next is wanted whole too. None asks for a patch.
    folder: Path | None


class Transport(Protocol):
    """A rank keeps its transport from version to version, and calls it in the background."""

    def __init__(self, blobs: Blobs) -> None: ...

    def read(self, outgoing: Outgoing) -> Any:
        """Take what is needed from the weights, which change again once this returns.

        The result is shown to the `send` of every rank, so that they can decide alike.
        """

    def send(self, outgoing: Outgoing, reports: Sequence[Any]) -> Sent:
        """Store the rank's part. The ranks' manifests are then joined.

        The manifest must name every blob that `receive` needs, as clean-up keeps just those.
        """

    def recognises(self, manifest: Manifest) -> bool:
        """Whether this transport sent it."""

    def receive(self, manifest: Manifest, folder: Path, held: Held | None) -> bool:
        """Lay the version out for reading, and return whether as a patch to `held`."""


class WholeFiles:
    """Each file is one blob."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    def read(self, outgoing: Outgoing) -> None:
        from rollbook_core.weights.shards import SHARDS, write_shards

        write_shards(outgoing.shards, outgoing.folder, SHARDS, outgoing.rank, outgoing.dtype)

    def send(self, outgoing: Outgoing, reports: Sequence[None] = ()) -> Sent:
        manifest = self._blobs.put_folder(outgoing.folder)
        return Sent(manifest, sum((outgoing.folder / name).stat().st_size for name in manifest))

    def recognises(self, manifest: Manifest) -> bool:
        return True

    def receive(self, manifest: Manifest, folder: Path, held: Held | None) -> bool:
        self._blobs.get_folder(manifest, folder)
        return False

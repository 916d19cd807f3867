"""How a version's weights travel from the learner to whoever loads them.

Both ends see a Hugging Face model or PEFT adapter folder, so no engine depends on the transport.
"""

from pathlib import Path
from typing import Protocol

from rollbook_storage.blobs import Blobs, Manifest


class Transport(Protocol):
    def __init__(self, blobs: Blobs) -> None: ...

    def send(self, folder: Path) -> Manifest:
        """Store one rank's files of the next version. The ranks' manifests are then joined.

        A rank keeps its transport from version to version, and calls this in the background.
        The manifest must name every blob that `receive` needs, as clean-up keeps just those.
        """

    def recognises(self, manifest: Manifest) -> bool:
        """Whether this transport sent it."""

    def receive(self, manifest: Manifest, folder: Path) -> None:
        """Lay out the files that all ranks sent, bit for bit. They are only read."""


class WholeFiles:
    """Each file is one blob."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    def send(self, folder: Path) -> Manifest:
        return self._blobs.put_folder(folder)

    def recognises(self, manifest: Manifest) -> bool:
        return True

    def receive(self, manifest: Manifest, folder: Path) -> None:
        self._blobs.get_folder(manifest, folder)


# The first publishes. A version is read by the first that recognises it, so stored runs open.
TRANSPORTS: list[type[Transport]] = [WholeFiles]


def for_publishing(blobs: Blobs) -> Transport:
    return TRANSPORTS[0](blobs)


def receive(blobs: Blobs, manifest: Manifest, folder: Path) -> None:
    transports = (kind(blobs) for kind in TRANSPORTS)
    next(each for each in transports if each.recognises(manifest)).receive(manifest, folder)

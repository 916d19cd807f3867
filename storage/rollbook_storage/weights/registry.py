"""The registry of transports."""

from pathlib import Path

from rollbook_storage.blobs import Blobs, Manifest
from rollbook_storage.weights.patch_chains import PatchChains
from rollbook_storage.weights.transport import Held, Transport, WholeFiles

# The first publishes. A version is read by the first that recognises it, so stored runs open.
TRANSPORTS: list[type[Transport]] = [PatchChains, WholeFiles]


def for_publishing(blobs: Blobs) -> Transport:
    return TRANSPORTS[0](blobs)


def receive(blobs: Blobs, manifest: Manifest, folder: Path, held: Held | None = None) -> bool:
    transports = (kind(blobs) for kind in TRANSPORTS)
    sender = next(each for each in transports if each.recognises(manifest))
    return sender.receive(manifest, folder, held)

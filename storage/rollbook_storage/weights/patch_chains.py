"""The transport that publishes: a whole version, and then a chain of patches to it.

A version's manifest names the whole version's files and every patch since. So it is complete in
itself: a sampler that joins late needs no other row, and clean-up, which keeps what manifests name,
cannot break a chain. A sampler that holds an earlier link fetches only the patches that it lacks.

A new chain begins when the patches would add up to more than a whole version, which also bounds
what a late sampler fetches at twice the model. A new learner always begins one. Adapters and
float32 models always travel whole, as a step changes nearly every number in them.
"""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rollbook_storage.blobs import Blobs, Manifest
from rollbook_storage.weights.transport import Held, Outgoing, Sent, WholeFiles

if TYPE_CHECKING:
    from rollbook_core.weights.patches import PatchWriter

LONGEST_CHAIN = 256  # which keeps manifests and the listing of blobs short
_PATCHES = "patches"  # the folder of those named NUMBER-RANK


class Sizes(NamedTuple):
    whole: int
    patch: float  # infinite if there is nothing to patch


class PatchChains:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs, self._whole_files = blobs, WholeFiles(blobs)
        self._writer: PatchWriter | None = None
        self._chain: Manifest = {}  # this rank's blobs
        self._length, self._chain_bytes = 0, 0.0  # of all ranks' patches

    def read(self, outgoing: Outgoing) -> Sizes:
        from rollbook_core.weights.patches import PatchWriter

        whole = sum(each.values.numel() * each.dtype.itemsize for each in outgoing.shards)
        if outgoing.dtype.itemsize > 2 or not outgoing.shards:
            self._whole_files.read(outgoing)
        elif self._writer is None:
            self._writer = PatchWriter(outgoing.shards, outgoing.dtype)
        else:
            (file := outgoing.folder / self._next_name(outgoing)).parent.mkdir()
            self._writer.write(outgoing.shards, file)
            return Sizes(whole, file.stat().st_size)
        return Sizes(whole, math.inf)

    def send(self, outgoing: Outgoing, reports: Sequence[Sizes]) -> Sent:
        chain_bytes = self._chain_bytes + sum(each.patch for each in reports)
        if chain_bytes >= sum(each.whole for each in reports) or self._length >= LONGEST_CHAIN:
            return self._begin_chain(outgoing)
        name = self._next_name(outgoing)
        self._chain = self._chain | self._blobs.put_files({name: outgoing.folder / name})
        self._length, self._chain_bytes = self._length + 1, chain_bytes
        return Sent(self._chain, (outgoing.folder / name).stat().st_size)

    def recognises(self, manifest: Manifest) -> bool:
        return any(map(_is_patch, manifest))

    def receive(self, manifest: Manifest, folder: Path, held: Held | None) -> bool:
        from rollbook_core.weights.patches import unpack

        if held and not held.manifest.items() < manifest.items():
            held = None
        new = {k: v for k, v in manifest.items() if not held or k not in held.manifest}
        self._blobs.get_folder(new, fetched := folder / "fetched")
        patches = sorted(fetched.glob(f"{_PATCHES}/*"))
        if held and held.folder is None:
            for patch in patches:
                unpack(patch, folder, int(patch.name.partition("-")[0]))
        else:
            _fold_all((held and held.folder) or fetched, patches, folder)
        shutil.rmtree(fetched)
        return bool(held and held.folder is None)

    def _next_name(self, outgoing: Outgoing) -> str:
        return f"{_PATCHES}/{self._length + 1:05d}-{outgoing.rank:05d}"

    def _begin_chain(self, outgoing: Outgoing) -> Sent:
        if self._writer is not None:
            shutil.rmtree(outgoing.folder / _PATCHES, ignore_errors=True)
            self._whole_files.read(replace(outgoing, shards=self._writer.published))
        sent = self._whole_files.send(outgoing)
        self._chain, self._length, self._chain_bytes = sent.manifest, 0, 0.0
        return sent


def _is_patch(name: str) -> bool:
    return name.startswith(f"{_PATCHES}/")


def _fold_all(whole: Path, patches: Sequence[Path], out: Path) -> None:
    from rollbook_core.weights.patches import fold
    from rollbook_core.weights.shards import rank_of

    for file in filter(Path.is_file, sorted(whole.iterdir())):
        if (rank := rank_of(file)) is None:
            shutil.copyfile(file, out / file.name)
        else:
            own = [patch for patch in patches if int(patch.name.partition("-")[2]) == rank]
            fold(file, own, out / file.name)

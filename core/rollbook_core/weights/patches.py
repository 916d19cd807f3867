"""Patches: the positions and new bits of the numbers that have changed since the last version.

At the learning rates of RL, a step moves few float32 master weights across a bfloat16 rounding
boundary (PULSE, arXiv 2602.03839). A patch holds the new bits themselves, never a difference, so
any number of patches give the learner's weights exactly.

A rank's patch is a safetensors file with an entry for each of its shards that changed. The entry is
zlib of: the count, the gaps between positions, then the new bits. Gaps and bits are laid out a byte
plane at a time, since their high bytes repeat. The header has the checksums of all the rank's
shards after the patch, computed from the weights and not from the patch.
"""

import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollbook_core.errors import StoreError
from rollbook_core.weights.checksums import Checksums, bits, checksum, total
from rollbook_core.weights.shards import Header, Shard, added_up

_ENTRY = struct.Struct("<QB8s")  # the count, a gap's bytes, and the numbers' dtype
_CHANGES = "changes"
_CHUNK = 1 << 22  # larger copies would be fresh pages each time, which cost more than comparing


class PatchWriter:
    """One rank's shards as it last published them, in host memory."""

    def __init__(self, shards: Sequence[Shard], dtype: torch.dtype) -> None:
        self.published = [replace(each, values=each.copied()) for each in shards]
        self._dtype = dtype

    def write(self, shards: Sequence[Shard], file: Path) -> None:
        """Write the patch that leads to these weights, which then count as published."""
        entries, sums = {}, {}
        for shard, published in zip(shards, self.published, strict=True):
            old = published.values.view(-1)
            positions, sums[shard.name] = self._update(old, shard.values.reshape(-1))
            if len(positions):
                entries[shard.name] = _encode(positions, old[positions])
        places = {shard.name: shard.place for shard in shards if shard.name in entries}
        save_file(entries, file, Header(places, Checksums(self._dtype, sums)).as_metadata())

    def _update(self, old: Tensor, live: Tensor) -> tuple[np.ndarray, int]:
        """Bring a copy up to date. Return where it differed, and the live weights' checksum."""
        positions, sums = [], []
        for start in range(0, len(live), _CHUNK):
            new = live[start : start + _CHUNK].to(old.dtype)
            sums.append(checksum(new, self._dtype))
            now, before = bits(new).cpu().numpy(), bits(old[start : start + _CHUNK]).numpy()
            changed = np.flatnonzero(now != before)
            before[changed] = now[changed]
            positions.append(changed + start)
        return np.concatenate(positions or [np.zeros(0, np.int64)]), total(sums)


def fold(whole: Path, patches: Sequence[Path], out: Path) -> None:
    """Write a rank's file of shards anew, with that rank's patches applied in order."""
    tensors = {name: values.clone() for name, values in load_file(whole).items()}
    for patch in patches:
        with safe_open(patch, "pt") as opened:
            for name in tensors.keys() & opened.keys():
                positions, values = _decode(opened.get_tensor(name))
                tensors[name].view(-1)[positions] = values
    final = Header.of(patches[-1]).checksums
    assert final is not None
    expected = Checksums(final.dtype, {name: final.by_name[name] for name in tensors})
    if wrong := expected.differing(tensors):
        raise StoreError(f"Patch {patches[-1].name} does not give the learner's {wrong[0]}.")
    save_file(tensors, out, replace(Header.of(whole), checksums=expected).as_metadata())


def unpack(patch: Path, folder: Path, number: int) -> None:
    """Decode a rank's patch for `Changes`. `number` is its version's place in the chain."""
    header, tensors = Header.of(patch), {}
    for name, entry in load_file(patch).items():
        positions, values = _decode(entry)
        tensors[f"{name}/positions"] = header.places[name].positions(positions)
        tensors[f"{name}/values"] = values
    save_file(tensors, folder / f"{_CHANGES}-{number:05d}-{patch.name}", header.as_metadata())


@dataclass(frozen=True)
class Change:
    name: str
    shape: Sequence[int]
    positions: Tensor  # in the flattened tensor, each once
    values: Tensor


class Changes:
    """All ranks' unpacked patches for one or more versions, ready to be applied."""

    def __init__(self, folder: Path) -> None:
        by_version = defaultdict[str, dict[Path, Header]](dict)
        for file in sorted(folder.glob(f"{_CHANGES}-*")):
            by_version[file.name.split("-")[1]][file] = Header.of(file)
        self._versions = list(by_version.values())
        self.names = {n for files in self._versions for each in files.values() for n in each.places}

    def __iter__(self) -> Iterator[Change]:
        """A tensor comes again for each later version that changes it."""
        for headers in self._versions:
            yield from _joined(headers)

    def checksums(self) -> Checksums:
        written = added_up(self._versions[-1].values())
        assert written is not None
        return written


def _joined(headers: Mapping[Path, Header]) -> Iterator[Change]:
    files = [load_file(file) for file in headers]
    shapes = {name: place.shape for each in headers.values() for name, place in each.places.items()}
    for name, shape in shapes.items():
        keys = f"{name}/positions", f"{name}/values"
        positions, values = (torch.cat([f[key] for f in files if key in f]) for key in keys)
        yield Change(name, shape, positions, values)


def _encode(positions: np.ndarray, values: Tensor) -> Tensor:
    gaps = np.diff(positions, prepend=0)
    gaps = gaps.astype(np.min_scalar_type(gaps.max()))
    dtype = str(values.dtype).removeprefix("torch.").encode()
    # There are no repeated strings to find, so the search for them is off.
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    packed = bytearray(packer.compress(_ENTRY.pack(len(gaps), gaps.itemsize, dtype)))
    for numbers in (gaps, bits(values).numpy()):
        for plane in numbers.view(np.uint8).reshape(len(numbers), -1).T:
            packed += packer.compress(plane.tobytes()) + packer.flush(zlib.Z_BLOCK)
    return torch.frombuffer(packed + packer.flush(), dtype=torch.uint8)


def _decode(entry: Tensor) -> tuple[Tensor, Tensor]:
    content = zlib.decompress(entry.numpy().tobytes())
    count, gap_bytes, dtype = _ENTRY.unpack_from(content)
    planes = np.frombuffer(content, np.uint8, offset=_ENTRY.size).reshape(-1, count)
    gaps = planes[:gap_bytes].T.copy().view(f"<u{gap_bytes}")[:, 0]
    values = torch.from_numpy(planes[gap_bytes:].T.copy().ravel())
    positions = torch.from_numpy(gaps.cumsum(dtype=np.int64))
    return positions, values.view(getattr(torch, dtype.rstrip(b"\0").decode()))

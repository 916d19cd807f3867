"""Files of shards: each rank writes the parts of tensors that it holds, with no gathering.

A file is safetensors, and its metadata says where in the whole tensor each entry lies. A reader
puts whole tensors together from any number of such files, so nothing that is stored depends on the
layout that wrote it. An entry with no place in the metadata is a whole tensor.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollbook_core.errors import StoreError
from rollbook_core.weights.checksums import Checksums, checksum, total

SHARDS = "shards"  # the stem of the files that hold a model's tensors
FILE_BYTES = 1 << 30
_COPIED_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class Place:
    """A box within a tensor. With one dimension, it is a stretch of the flattened tensor."""

    shape: Sequence[int]  # of the whole
    start: Sequence[int]
    size: Sequence[int]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        return cls(shape, [0] * len(shape), shape)

    def within(self, whole: Tensor) -> Tensor:
        box = tuple(slice(at, at + n) for at, n in zip(self.start, self.size, strict=True))
        return (whole.view(-1) if len(box) == 1 else whole)[box]

    def positions(self, own: Tensor) -> Tensor:
        """Turn positions in the flattened box into positions in the flattened whole."""
        strides = [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]
        strides = [1] if len(self.start) == 1 else strides
        corner = sum(at * stride for at, stride in zip(self.start, strides, strict=True))
        if len(self.size) == 1 or list(self.size[1:]) == list(self.shape[1:]):
            return own + corner
        indices = torch.unravel_index(own, self.size)
        return torch.stack([i * n for i, n in zip(indices, strides, strict=True)]).sum(0) + corner


@dataclass(frozen=True)
class Shard:
    name: str  # of the whole tensor
    values: Tensor  # perhaps the live weights, on any device
    place: Place
    dtype: torch.dtype  # in which it is stored

    @classmethod
    def whole(cls, name: str, values: Tensor) -> Self:
        return cls(name, values, Place.whole(values.shape), values.dtype)

    def copied(self) -> Tensor:
        """Return the numbers as they are stored, in host memory of their own."""
        host = torch.empty(self.values.shape, dtype=self.dtype)
        # In parts, as the next step may be at its peak of GPU memory.
        parts = (each.reshape(-1).split(_COPIED_AT_ONCE) for each in (host, self.values))
        for target, source in zip(*parts, strict=True):
            target.copy_(source if source.is_cpu else source.to(self.dtype))
        return host


@dataclass(frozen=True)
class Header:
    """What a file says of its entries."""

    places: Mapping[str, Place]
    checksums: Checksums | None = None

    def as_metadata(self) -> dict[str, str]:
        metadata = {"places": json.dumps({k: asdict(v) for k, v in self.places.items()})}
        if self.checksums:
            metadata["checksums"] = json.dumps(self.checksums.by_name)
            metadata["checksum_dtype"] = str(self.checksums.dtype).removeprefix("torch.")
        return metadata

    @classmethod
    def of(cls, file: Path) -> Self:
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
            if "places" not in metadata:
                names = opened.keys()
                return cls({n: Place.whole(opened.get_slice(n).get_shape()) for n in names})
        header = cls({k: Place(**v) for k, v in json.loads(metadata["places"]).items()})
        if "checksums" not in metadata:
            return header
        dtype = getattr(torch, metadata["checksum_dtype"])
        return replace(header, checksums=Checksums(dtype, json.loads(metadata["checksums"])))


def write_shards(
    shards: Sequence[Shard],
    folder: Path,
    stem: str,
    rank: int,
    checksum_dtype: torch.dtype | None = None,
) -> None:
    """Write one rank's files, holding no more than one file's worth of copies at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, group in enumerate(_by_file(shards)):
        sums = None
        if checksum_dtype:
            by_name = {each.name: checksum(each.values, checksum_dtype) for each in group}
            sums = Checksums(checksum_dtype, by_name)
        save_file(
            {each.name: each.copied() for each in group},
            folder / f"{stem}-{rank:05d}-{number:03d}.safetensors",
            Header({each.name: each.place for each in group}, sums).as_metadata(),
        )


def _by_file(shards: Sequence[Shard]) -> Iterator[list[Shard]]:
    group, size = list[Shard](), 0
    for shard in shards:
        group.append(shard)
        size += shard.values.numel() * shard.dtype.itemsize
        if size >= FILE_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def has_shards(folder: Path) -> bool:
    return any(folder.glob(f"{SHARDS}-*"))


def rank_of(file: Path) -> int | None:
    """Return the rank that wrote a file of a model's shards, and None for any other file."""
    return int(file.name.split("-")[1]) if file.name.startswith(f"{SHARDS}-") else None


def added_up(headers: Iterable[Header]) -> Checksums | None:
    """Return the checksums of whole tensors, if these files have those of their parts."""
    parts, dtype = defaultdict[str, list[int]](list), None
    for header in headers:
        if header.checksums is None:
            return None
        dtype = header.checksums.dtype
        for name, value in header.checksums.by_name.items():
            parts[name].append(value)
    return Checksums(dtype, {name: total(each) for name, each in parts.items()}) if dtype else None


class ShardFiles:
    """Whole tensors, from the files of all ranks."""

    def __init__(self, folder: Path, stem: str = SHARDS) -> None:
        self._folder = folder
        files = sorted(folder.glob(f"{stem}*.safetensors"))
        self._headers = {file: Header.of(file) for file in files}
        self._parts = defaultdict[str, list[tuple[Path, Place]]](list)
        for file, header in self._headers.items():
            for name, place in header.places.items():
                self._parts[name].append((file, place))
        self.names = list(self._parts)

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield whole tensors, which must not be written to: they may be the files' memory."""
        return ((name, self._assemble(name)) for name in names)

    def checksums(self, dtype: torch.dtype) -> Checksums:
        """Return what must hold of these tensors, once they are loaded in `dtype`."""
        written = added_up(self._headers.values())
        if written and dtype in (written.dtype, torch.float32):  # which change no number
            return written
        return Checksums.of(self.read(self.names), dtype)

    def _assemble(self, name: str) -> Tensor:
        parts = self._parts.get(name, [])
        if not parts or sum(math.prod(p.size) for _, p in parts) != math.prod(parts[0][1].shape):
            raise StoreError(f"The files in {self._folder} do not have all of {name}.")
        whole = None
        for file, place in parts:
            with safe_open(file, "pt") as opened:
                values: Tensor = opened.get_tensor(name)
            if len(parts) == 1:
                return values.view(tuple(place.shape))
            whole = values.new_empty(place.shape) if whole is None else whole
            place.within(whole).copy_(values)
        assert whole is not None
        return whole

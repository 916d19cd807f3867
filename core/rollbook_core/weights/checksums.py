"""A checksum of a tensor's numbers that does not depend on how they are arranged.

Each 16 bits are read as an integer x, and x + 2x²(x + K) is added up modulo 2³². No two values of x
give the same term, and unlike in a plain sum, changes do not cancel. The checksums of a tensor's
parts add up to that of the whole, however it is sharded, fused, transposed or padded with zeros. So
the learner's ranks and an engine can each sum up what they hold, in layouts that have nothing in
common. For the same reason a checksum cannot see right numbers in wrong places.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_K = 0x2C1B3C6D
# On a CPU a chunk stays in the cache through all the passes. On a GPU, launches are what costs.
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 25


def bits(values: Tensor) -> Tensor:
    """View numbers as integers, which are equal only if every bit is."""
    return values.view(_INTEGERS[values.itemsize])


def checksum(values: Tensor, dtype: torch.dtype) -> int:
    """Return the 32-bit checksum of the numbers as they are in `dtype`."""
    chunks = values.detach().reshape(-1).split(_CPU_CHUNK if values.is_cpu else _GPU_CHUNK)
    # Allocating for each chunk would take longer than the arithmetic.
    scratch = values.new_empty((2, len(chunks[0]) * dtype.itemsize // 2), dtype=torch.int32)
    (x, term), sums = scratch, []
    for chunk in chunks:
        halves = chunk.to(dtype).contiguous().view(torch.int16)
        if len(halves) < len(x):
            x, term = scratch[:, : len(halves)]
        torch.add(x.copy_(halves), _K, out=term).mul_(x)
        sums.append(x.addcmul_(term, x, value=2).sum(dtype=torch.int32))
    return total(torch.stack(sums).tolist())


def total(parts: Iterable[int]) -> int:
    """Return the checksum of a whole, from those of its parts."""
    return sum(parts) % 2**32


@dataclass(frozen=True)
class Checksums:
    dtype: torch.dtype
    by_name: Mapping[str, int]

    @classmethod
    def of(cls, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> Self:
        return cls(dtype, {name: checksum(values, dtype) for name, values in tensors})

    def differing(self, held: Mapping[str, Tensor]) -> list[str]:
        """Return the names whose tensors `held` lacks, or has with other numbers."""
        return [
            name
            for name, expected in self.by_name.items()
            if name not in held or checksum(held[name], self.dtype) != expected
        ]

"""A checksum of a tensor's numbers that does not depend on how they are arranged.

Each number's bits are scrambled, and the results are added up. So the checksums of a tensor's parts
add up to that of the whole, however it is sharded, fused with others, transposed or padded with
zeros. The learner's ranks and an engine can therefore each sum up what they hold, in layouts that
have nothing in common. For the same reason it cannot see right numbers in wrong places.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MULTIPLIER = 0x2C1B3C6D
# On a CPU a chunk stays in the cache through all the passes. On a GPU, launches are what costs.
_CPU_CHUNK, _GPU_CHUNK = 1 << 16, 1 << 25


def bits(values: Tensor) -> Tensor:
    """View numbers as integers, which are equal only if every bit is."""
    return values.view(_INTEGERS[values.itemsize])


def checksum(values: Tensor, dtype: torch.dtype) -> int:
    """Return the 32-bit checksum of the numbers as they are in `dtype`."""
    sums = []
    for chunk in values.detach().reshape(-1).split(_CPU_CHUNK if values.is_cpu else _GPU_CHUNK):
        mixed = bits(chunk.to(dtype)).to(torch.int32, copy=True).mul_(_MULTIPLIER)
        mixed ^= mixed >> 15
        sums.append(mixed.mul_(mixed).sum(dtype=torch.int32))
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

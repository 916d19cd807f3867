"""Keys and values of many sequences, in one tensor whose used slots have no gaps.

Attention can then read the first slots as a plain view, with no gathering. The price is a copy when
a sequence forks or when one from the end fills a freed slot.
"""

import torch
from torch import Tensor


class KvPool:
    def __init__(self) -> None:
        # [layers, keys or values, slots, heads, positions, width], made on first use
        self._data = torch.zeros(0, 0, 0, 0, 0, 0)
        self.lengths: list[int] = []

    def layers(self, slots: int = 0, positions: int = 0) -> Tensor:
        """Return a view of the part in use, or of a larger one."""
        slots, positions = max(slots, len(self.lengths)), max(positions, *self.lengths)
        self._reserve(slots, positions)
        return self._data[:, :, :slots, :, :positions]

    def entries(self, slot: int) -> Tensor:
        return self._data[:, :, slot, :, : self.lengths[slot]]

    def append(self, entries: Tensor) -> int:
        """Store [layers, 2, heads, positions, width] entries, and return their slot."""
        layers, _, heads, length, width = entries.shape
        if not len(self._data):
            self._data = entries.new_zeros(layers, 2, 0, heads, 0, width)
        slot = len(self.lengths)
        self._reserve(slot + 1, length)
        self._data[:, :, slot, :, :length] = entries
        self.lengths.append(length)
        return slot

    def extend(self) -> None:
        """Count one more position in every slot. `layers` then makes room for it."""
        self.lengths = [length + 1 for length in self.lengths]

    def keep(self, sources: list[int]) -> list[int]:
        """Keep one slot for each of `sources`, copying as few as possible; return where each is."""
        count = len(sources)
        self._reserve(count, 0)
        # A slot below `count` that is still wanted stays put, so no copy overwrites a source.
        staying = {slot: place for place, slot in enumerate(sources) if slot < count}
        free = (slot for slot in range(count) if slot not in staying)
        slots, lengths = [], [0] * count
        for place, source in enumerate(sources):
            slot = source if staying.get(source) == place else next(free)
            length = self.lengths[source]
            if slot != source:
                self._data[:, :, slot, :, :length] = self._data[:, :, source, :, :length]
            slots.append(slot)
            lengths[slot] = length
        self.lengths = lengths
        return slots

    def _reserve(self, slots: int, positions: int) -> None:
        old = self._data
        shape = list(old.shape)
        if slots <= shape[2] and positions <= shape[4]:
            return
        shape[2], shape[4] = _grown(shape[2], slots, 1), _grown(shape[4], positions, 16)
        self._data = old.new_zeros(shape)
        self._data[:, :, : old.shape[2], :, : old.shape[4]] = old


def _grown(have: int, need: int, least: int) -> int:
    return have if need <= have else max(need, have * 3 // 2, least)

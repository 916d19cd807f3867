"""What a decoder keeps of many sequences, in tensors whose used slots have no gaps.

Attention can then read the first slots as a plain view, with no gathering. The price is a copy when
a sequence forks or when one from the end fills a freed slot.

Outside a pool, the keys and values of some tokens are their *entries*: a [tokens, features] tensor
that `KvLayout` explains. Layers may differ in their heads and widths, and may borrow the keys and
values of an earlier layer, which are then held once.
"""

from itertools import accumulate
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.fast_paths import attend_to_nothing, short_row
from rollbook_core.models.kernels.attention import LayerOptions
from rollbook_core.models.kernels.recurrent import State

Place = tuple[int, int]  # a group of like tensors, and one of them
_LAYOUTS: "WeakKeyDictionary[CausalLM, KvLayout]" = WeakKeyDictionary()


class KvLayout(NamedTuple):
    groups: list[tuple[int, int, int]]  # how many tensors have a shape, and its heads and width
    layers: list[tuple[Place, Place]]  # of the keys and the values, for each call of attention

    @classmethod
    def of(cls, lm: CausalLM) -> "KvLayout":
        if lm not in _LAYOUTS:
            _LAYOUTS[lm] = cls._observed(lm)
        return _LAYOUTS[lm]

    @classmethod
    def _observed(cls, lm: CausalLM) -> Self:
        by_shape: dict[tuple[int, int], list[Tensor]] = {}
        layers = []

        def place(tensor: Tensor) -> Place:
            shape = tensor.shape[1], tensor.shape[3]
            like = by_shape.setdefault(shape, [])
            if not any(each is tensor for each in like):
                like.append(tensor)
            return list(by_shape).index(shape), [each is tensor for each in like].index(True)

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: LayerOptions) -> Tensor:
            layers.append((place(key), place(value)))
            return attend_to_nothing(query, key, value, layer)

        with torch.no_grad():
            lm.attended_states(short_row(lm, 0), attend)
        return cls([(len(like), *shape) for shape, like in by_shape.items()], layers)

    @property
    def features(self) -> int:
        return sum(count * heads * width for count, heads, width in self.groups)

    def by_group(self, entries: Tensor) -> list[Tensor]:
        """Return a [tensors, heads, tokens, width] view for each group."""
        ends = accumulate(count * heads * width for count, heads, width in self.groups)
        parts = entries.tensor_split(list(ends), dim=1)
        pairs = zip(parts, self.groups, strict=False)
        return [part.unflatten(1, shape).permute(1, 2, 0, 3) for part, shape in pairs]


class KvPool:
    """Each slot has a sequence's keys and values, and may have the recurrent state after it."""

    def __init__(self, layout: KvLayout, dtype: torch.dtype, device: torch.device) -> None:
        self._layout, self._like = layout, torch.zeros(0, dtype=dtype, device=device)
        self._slots = self._positions = 0
        # For each group, [tensors, slots, heads, positions, width]
        self._data = [self._like.new_zeros(n, 0, heads, 0, w) for n, heads, w in layout.groups]
        self._states: State = {}  # made on first use
        self.lengths: list[int] = []

    def view(self, slots: int = 0, positions: int = 0) -> tuple[list[Tensor], State]:
        """Return each group and the states, as views of the part in use or of a larger one."""
        slots, positions = max(slots, len(self.lengths)), max(positions, *self.lengths)
        self._reserve(slots, positions)
        states = {key: part[:slots] for key, part in self._states.items()}
        return [group[:, :slots, :, :positions] for group in self._data], states

    def entries(self, slot: int, start: int = 0) -> Tensor:
        """Return a copy of a slot's entries, from the position `start` on."""
        stop = self.lengths[slot]
        entries = self._like.new_empty(max(0, stop - start), self._layout.features)
        for part, group in zip(self._layout.by_group(entries), self._data, strict=True):
            part.copy_(group[:, slot, :, start:stop])
        return entries

    def state(self, slot: int) -> State:
        return {key: part[slot : slot + 1] for key, part in self._states.items()}

    def append(self, entries: Tensor, state: State | None = None) -> int:
        """Store a sequence, and return its slot."""
        slot = len(self.lengths)
        self._reserve(slot + 1, len(entries))
        for group, part in zip(self._data, self._layout.by_group(entries), strict=True):
            group[:, slot, :, : len(entries)] = part
        for key, part in (state or {}).items():
            if key not in self._states:
                self._states[key] = part.new_zeros(self._slots, *part.shape[1:])
            self._states[key][slot] = part[0]
        self.lengths.append(len(entries))
        return slot

    def extend(self) -> None:
        """Count one more position in every slot. `view` then makes room for it."""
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
                for group in self._data:
                    group[:, slot, :, :length] = group[:, source, :, :length]
                for part in self._states.values():
                    part[slot] = part[source]
            slots.append(slot)
            lengths[slot] = length
        self.lengths = lengths
        return slots

    def _reserve(self, slots: int, positions: int) -> None:
        if slots <= self._slots and positions <= self._positions:
            return
        more_slots = _grown(self._slots, slots, 1) - self._slots
        more_positions = _grown(self._positions, positions, 16) - self._positions
        self._data = [
            pad(each, (0, 0, 0, more_positions, 0, 0, 0, more_slots)) for each in self._data
        ]
        if more_slots:
            self._states = {
                key: torch.cat([part, part.new_zeros(more_slots, *part.shape[1:])])
                for key, part in self._states.items()
            }
        self._slots, self._positions = self._slots + more_slots, self._positions + more_positions


def _grown(have: int, need: int, least: int) -> int:
    return have if need <= have else max(need, have * 3 // 2, least)

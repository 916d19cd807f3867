"""Sequences laid out in one row so that each shared prefix appears once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rollbook_core.types import Ids, MediaItem

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """A trie in depth-first order: node i may attend to node j exactly if j <= i < ends[j]."""

    tokens: Indices
    positions: Indices
    ends: Indices
    paths: list[Indices]  # for each sequence, the node that holds each of its tokens
    pictures: Sequence[MediaItem] = ()  # those whose marks are among the tokens

    @classmethod
    def of(cls, sequences: Sequence[Ids], pictures: Sequence[MediaItem] = ()) -> Self:
        room = sum(len(sequence) for sequence in sequences)
        tokens, positions, ends = (np.zeros(room, np.int64) for _ in range(3))
        paths = [np.zeros(0, np.int64)] * len(sequences)
        path, size = np.zeros(0, np.int64), 0
        for index in sorted(range(len(sequences)), key=lambda i: _order(sequences[i])):
            sequence = sequences[index]
            shared = shared_length(tokens[path], sequence)
            added = np.arange(size, size + len(sequence) - shared)
            tokens[added], positions[added] = sequence[shared:], np.arange(shared, len(sequence))
            path, size = np.concatenate([path[:shared], added]), size + len(added)
            ends[path], paths[index] = size, path
        return cls(tokens[:size], positions[:size], ends[:size], paths, pictures)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_chain(self) -> bool:
        """Whether the tree has no fork, so that plain causal attention is right."""
        return bool(self.positions[-1] == len(self) - 1)


def pack(families: Sequence[Sequence[Ids]], budget: int) -> list[list[tuple[int, int]]]:
    """Split sequences into trees of at most `budget` nodes, as (family, member) indices.

    A family is cut only if it alone exceeds the budget, and a longer sequence gets a tree to
    itself. A budget of 0 keeps every sequence apart.
    """
    packs: list[list[tuple[int, int]]] = []
    size, last = 0, np.zeros(0, np.int32)
    occupied = [index for index, family in enumerate(families) if family]
    for index in sorted(occupied, key=lambda i: min(map(_order, families[i]))):
        members = sorted(enumerate(families[index]), key=lambda pair: _order(pair[1]))
        whole = _growth(last, [sequence for _, sequence in members])
        for place, (member, sequence) in enumerate(members):
            growth = _growth(last, [sequence])
            if not packs or size + (whole if place == 0 else growth) > budget:
                packs.append([])
                size, growth = 0, len(sequence)
            packs[-1].append((index, member))
            size, last = size + growth, sequence
    return packs


def shared_length(left: NDArray[np.integer], right: NDArray[np.integer]) -> int:
    length = min(len(left), len(right))
    differences = np.flatnonzero(left[:length] != right[:length])
    return int(differences[0]) if len(differences) else length


def _growth(last: Ids, sequences: list[Ids]) -> int:
    """Return at least the number of nodes that `sequences` add to a tree holding `last`."""
    pairs = zip([last, *sequences], sequences, strict=False)
    return sum(len(after) - shared_length(before, after) for before, after in pairs)


def _order(sequence: Ids) -> bytes:
    return sequence.astype(">u8").tobytes()

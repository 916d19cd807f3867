"""Sequences packed into one row in which each shared prefix appears once.

The rollouts of a group begin with the same prompt, so running them apart would repeat most of the
work. Here they form a trie, whose nodes are listed in depth-first order. For "abc" and "abde":

    node       0  1  2  3  4
    tokens     a  b  c  d  e
    positions  0  1  2  2  3
    ends       5  5  3  5  5    the node after the last one of its subtree

A node's subtree is a contiguous range, so node i attends to node j exactly if j <= i < ends[j].
With that mask and these position ids, each node gets the state that it would have in its own
sequence, and the gradients of all the sequences add up in the nodes that they share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rollbook_core.types import Ids, MediaItem

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """`tokens`, `positions` and `ends` have an entry for each node."""

    tokens: Indices
    positions: Indices
    ends: Indices
    paths: list[Indices]  # for each sequence, the node that holds each of its tokens
    pictures: Sequence[MediaItem] = ()  # those whose placeholder ids are among the tokens

    @classmethod
    def of(cls, sequences: Sequence[Ids], pictures: Sequence[MediaItem] = ()) -> Self:
        """In sorted order, a sequence shares no more with any earlier one than with the last."""
        capacity = sum(len(sequence) for sequence in sequences)
        tokens, positions, ends = (np.zeros(capacity, np.int64) for _ in range(3))
        paths = [np.zeros(0, np.int64)] * len(sequences)
        path, size = np.zeros(0, np.int64), 0
        for index in sorted(range(len(sequences)), key=lambda i: _sort_key(sequences[i])):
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

    @property
    def depth(self) -> int:
        """The length of the longest sequence."""
        return int(self.positions.max()) + 1

    def parents(self) -> Indices:
        """Return the node before each one in its sequence, and -1 for a first token."""
        parents = np.full(len(self), -1)
        for path in self.paths:
            parents[path[1:]] = path[:-1]
        return parents

    def picture_ends(self) -> Indices:
        """Return, for each node, the one after its run of placeholders; for text, the next one."""
        goes_on = (self.tokens[1:] < 0) & (np.diff(self.tokens) == 0)
        goes_on &= np.diff(self.positions) == 1
        starts = np.flatnonzero(np.append(~goes_on, True)) + 1
        return starts[np.searchsorted(starts, np.arange(len(self)), side="right")]


def pack(groups: Sequence[Sequence[Ids]], budget: int) -> list[list[tuple[int, int]]]:
    """Split sequences into trees of at most `budget` nodes, as (group, member) indices.

    A group is cut only if it alone exceeds the budget, and a longer sequence gets a tree to
    itself. A budget of 0 keeps every sequence apart.
    """
    packs: list[list[tuple[int, int]]] = []
    size, last = 0, np.zeros(0, np.int32)
    occupied = [index for index, group in enumerate(groups) if group]
    for index in sorted(occupied, key=lambda i: min(map(_sort_key, groups[i]))):
        members = sorted(enumerate(groups[index]), key=lambda pair: _sort_key(pair[1]))
        group_growth = _growth(last, [sequence for _, sequence in members])
        for number, (member, sequence) in enumerate(members):
            growth = _growth(last, [sequence])
            if not packs or size + (group_growth if number == 0 else growth) > budget:
                packs.append([])
                size, growth = 0, len(sequence)
            packs[-1].append((index, member))
            size, last = size + growth, sequence
    return packs


def tree_size(sequences: Sequence[Ids]) -> int:
    return _growth(np.zeros(0, np.int32), sorted(sequences, key=_sort_key))


def shared_length(left: NDArray[np.integer], right: NDArray[np.integer]) -> int:
    length = min(len(left), len(right))
    differences = np.flatnonzero(left[:length] != right[:length])
    return int(differences[0]) if len(differences) else length


def _growth(last: Ids, sequences: list[Ids]) -> int:
    """Return at least the number of nodes that `sequences` add to a tree holding `last`."""
    pairs = zip([last, *sequences], sequences, strict=False)
    return sum(len(after) - shared_length(before, after) for before, after in pairs)


def _sort_key(sequence: Ids) -> bytes:
    return sequence.astype(">u8").tobytes()

"""Rotary embeddings whose frequencies change with the length of a sequence.

LongRoPE, as in Phi, has short factors for a sequence within the model's original context, and long
ones for all positions of a longer sequence. Transformers chooses by the largest position in a call,
so a token's log-prob would depend on what follows it and on the rest of the batch.

Here a token is always predicted as by a plain pass over just the tokens before it, which is what
Transformers' `generate` does. A sequence that outgrows the original context is therefore run twice:
up to there with the short factors, and whole with the long ones. Both kinds can be in one pass, as
the position ids of long sequences carry a mark, and in one tree, where they have different roots.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollbook_core.models.prefix_tree import Indices, PrefixTree
from rollbook_core.types import Ids, MediaItem

_MARK = 1 << 40  # beyond any position or token id


class LongRope:
    """Sequences of more than `switch` tokens are long. For most models, none is."""

    def __init__(self, switch: int = sys.maxsize) -> None:
        self.switch = switch

    def mark(self, length: int) -> int:
        """Return what to add to the position ids of a sequence of this length."""
        return _MARK if length > self.switch else 0

    def marks(self, tree: PrefixTree) -> Indices:
        """The same for each node of a tree that `tree_of` made."""
        marks = np.zeros(len(tree), np.int64)
        for path in tree.paths:
            marks[path] = self.mark(len(path))
        return marks

    def keys(self, tokens: Ids) -> Ids:
        """Return ids by which a long sequence has no prefix in common with a short one."""
        if len(tokens) <= self.switch:
            return tokens
        keys: Ids = np.append(int(tokens[0]) + _MARK, tokens[1:])
        return keys

    def tree_of(self, sequences: Sequence[Ids], pictures: Sequence[MediaItem]) -> PrefixTree:
        tree = PrefixTree.of([self.keys(each) for each in sequences], pictures)
        tree.tokens[[path[0] for path in tree.paths]] = [each[0] for each in sequences]
        return tree

    def split(self, tree: PrefixTree) -> tuple[PrefixTree, Indices]:
        """Return a tree with both runs of each long sequence, and where each node is in it."""
        long = [path for path in tree.paths if len(path) > self.switch]
        paths = [*long, *(path[: self.switch] for path in tree.paths)]
        both = self.tree_of([tree.tokens[path] for path in paths], tree.pictures)
        nodes = np.zeros(len(tree), np.int64)
        for old, new in zip(paths, both.paths, strict=True):  # the short runs come last, and win
            nodes[old] = new
        return both, nodes


def fix_dynamic_scaling(decoder: nn.Module) -> None:
    """Dynamic NTK scaling acts only beyond the model's context, which no row exceeds.

    Left on, it would still read the largest position back from the device at every step.
    """
    module: Any
    for module in decoder.modules():
        if getattr(module, "rope_type", None) == "dynamic":
            module.rope_type = "default"


@torch.no_grad()
def switching_embedding(decoder: nn.Module) -> tuple[nn.Module, int] | None:
    """Return a rotary embedding whose values change beyond some length, and that length."""
    rotary: Any = getattr(decoder, "rotary_emb", None)
    if getattr(rotary, "rope_type", None) != "longrope":
        return None
    switch = rotary.config.rope_parameters["original_max_position_embeddings"]
    like = rotary.inv_freq.float()
    positions = torch.tensor([[1, 1], [1, switch]], device=like.device)
    short, long = (torch.stack(rotary(like, each[None]))[:, 0, 0] for each in positions)
    return None if torch.equal(short, long) else (rotary, switch)


def follow_marks(rotary: nn.Module, switch: int) -> None:
    """Have marked positions take the long factors. Unmarked ones are treated as before."""
    rotary.forward = partial(_by_marks, rotary, switch)


def _by_marks(
    rotary: nn.Module, switch: int, x: Tensor, position_ids: Tensor
) -> tuple[Tensor, ...]:
    stock, is_long = partial(type(rotary).forward, rotary, x), position_ids >= _MARK
    short = stock(position_ids.masked_fill(is_long, 0))
    # One more position, beyond the original context, makes the model's code take the long factors.
    long = stock(nn.functional.pad(position_ids % _MARK, (0, 1), value=switch))
    pairs = zip(long, short, strict=True)
    return tuple(torch.where(is_long[..., None], one[:, :-1], other) for one, other in pairs)

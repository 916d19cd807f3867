"""Attention over a prefix tree, and the hook by which a Transformers model is made to use it.

This module registers an attention implementation named "rollbook". A layer that is given the
keyword `rollbook_attention` hands its queries, keys and values to that function, and is otherwise
plain SDPA. Tree attention, context parallelism and the sampler's KV cache all enter there.

A dense mask for a tree would take nodes × nodes memory, nearly all of it for pairs that cannot see
each other. `TreeAttention` and `FlexTreeAttention` both work in blocks and skip those pairs.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rollbook_core.models.prefix_tree import Indices, PrefixTree

NAME = "rollbook"
# From [1, heads, nodes, width] queries, keys and values and the scale, to [1, nodes, heads, width].
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
_SMALLEST_BLOCK = {"cpu": 64, "cuda": 1024}
# Smaller blocks skip more of what is hidden, but each has a copy of its path's keys.
_BLOCKS_IN_A_PATH = {"cpu": 5, "cuda": 1}
# Beyond this depth a block's own mask, which is depth × depth, costs more than compiling.
_FLEX_FROM_DEPTH = 2048
_FLEX_BLOCK = 128


class TreeAttention:
    """Attention over a prefix tree, a block of nodes at a time, with no nodes × nodes mask.

    In depth-first order, whatever a block's nodes can see before the block lies on the path to
    its first node. So a block attends to that path and itself, and skips the rest of the tree.
    """

    def __init__(
        self, tree: PrefixTree, device: torch.device, nodes: Indices | None = None
    ) -> None:
        """Queries are those of `nodes`, by default all. Keys and values are the whole tree's."""
        nodes = np.arange(len(tree)) if nodes is None else nodes
        self._is_chain = tree.is_chain and len(nodes) == len(tree)
        depth = int(tree.positions.max()) + 1
        size = max(_SMALLEST_BLOCK[device.type], math.ceil(depth / _BLOCKS_IN_A_PATH[device.type]))
        ends = torch.tensor(tree.ends, device=device)
        key_nodes, self._visible = [], []
        consecutive_runs = np.split(nodes, np.flatnonzero(np.diff(nodes) > 1) + 1)
        for run in [] if self._is_chain else consecutive_runs:
            for start in run[::size].tolist():
                own = torch.arange(start, min(start + size, run[-1] + 1), device=device)
                ancestors = (ends[:start] > start).nonzero()[:, 0]
                key_nodes.append(torch.cat([ancestors, own]))
                self._visible.append(visibility(own, key_nodes[-1], ends))
        self._key_nodes = torch.cat(key_nodes) if key_nodes else ends[:0]
        self._masks: list[Tensor] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if query.is_cuda:  # its masked kernels lack grouped queries
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        attend = partial(sdpa, scale=scale, enable_gqa=query.shape[1] != key.shape[1])
        if self._is_chain:
            return attend(query, key, value, is_causal=True).transpose(1, 2).contiguous()
        # Additive, or each layer would convert the masks and keep copies of its own.
        self._masks = self._masks or [mask.to(value.dtype).log() for mask in self._visible]
        heights, widths = zip(*(mask.shape for mask in self._masks), strict=True)
        keys, values = (self._gathered(each).split(widths, 2) for each in (key, value))
        blocks = zip(query.split(heights, 2), keys, values, self._masks, strict=True)
        return torch.cat([attend(*block).transpose(1, 2) for block in blocks], dim=1)

    def _gathered(self, entries: Tensor) -> Tensor:
        """Nodes come first in memory, as a layer makes them, so that each is copied whole."""
        return entries[0].transpose(0, 1).index_select(0, self._key_nodes).transpose(0, 1)[None]


class FlexTreeAttention:
    """The same in one fused kernel, whose mask has an entry for each pair of 128-node blocks."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        from torch.nn.attention.flex_attention import BlockMask

        count = math.ceil(len(tree) / _FLEX_BLOCK)
        ends = torch.tensor(np.pad(tree.ends, (0, -len(tree) % _FLEX_BLOCK)), device=device)
        by_block, keys = ends.view(count, _FLEX_BLOCK), torch.arange(count, device=device)
        queries = keys[:, None]
        any_visible = (keys <= queries) & (queries * _FLEX_BLOCK < by_block.amax(1))
        all_visible = (keys < queries) & ((queries + 1) * _FLEX_BLOCK <= by_block.amin(1))
        self.mask = BlockMask.from_kv_blocks(
            *_block_lists(any_visible & ~all_visible),
            *_block_lists(all_visible),
            BLOCK_SIZE=_FLEX_BLOCK,
            mask_mod=lambda _row, _head, query, key: (key <= query) & (query < ends[key]),
            seq_lengths=(len(tree), len(tree)),
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key = query.to(value.dtype), key.to(value.dtype)  # rotary may have widened them
        options = {"block_mask": self.mask, "scale": scale, "enable_gqa": True}
        output: Tensor = _flex(compiled=query.is_cuda)(query, key, value, **options)
        return output.transpose(1, 2).contiguous()


def for_tree(tree: PrefixTree, device: torch.device) -> Attend:
    # Flex attention has no backward pass on a CPU, and a chain needs no mask anywhere.
    if device.type == "cuda" and not tree.is_chain and tree.positions.max() >= _FLEX_FROM_DEPTH:
        return FlexTreeAttention(tree, device)
    return TreeAttention(tree, device)


def _block_lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many blocks each row has, and their numbers first in the row."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1).int()[None, None], order.int()[None, None]


@cache
def _flex(*, compiled: bool) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True) if compiled else flex_attention


def visibility(queries: Tensor, keys: Tensor, ends: Tensor) -> Tensor:
    """Return which of these nodes may attend to which."""
    return (keys <= queries[:, None]) & (queries[:, None] < ends[keys])


def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    rollbook_attention: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if rollbook_attention is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return rollbook_attention(query, key, value, scale), None


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, sdpa_mask)

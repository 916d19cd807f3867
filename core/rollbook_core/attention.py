"""An attention implementation for Transformers that hands each layer's work to a callback."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rollbook_core.prefix_tree import Indices, PrefixTree

NAME = "rollbook"
# From [1, heads, nodes, width] queries, keys and values and the scale, to [1, nodes, heads, width].
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
_SMALLEST_BLOCK = {"cpu": 96, "cuda": 1024}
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
        # No shorter than the deepest path, so that copying paths at most doubles the keys.
        size = max(_SMALLEST_BLOCK[device.type], int(tree.positions.max()) + 1)
        ends = torch.tensor(tree.ends, device=device)
        self._blocks = []
        for run in (
            [] if self._is_chain else np.split(nodes, np.flatnonzero(np.diff(nodes) > 1) + 1)
        ):
            for start in run[::size].tolist():
                own = torch.arange(start, min(start + size, run[-1] + 1), device=device)
                keys = torch.cat([(ends[:start] > start).nonzero()[:, 0], own])
                self._blocks.append((keys, visibility(own, keys, ends)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        attend = torch.nn.functional.scaled_dot_product_attention
        if query.is_cuda:  # its masked kernels lack grouped queries
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        options: dict[str, Any] = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
        if self._is_chain:
            return attend(query, key, value, is_causal=True, **options).transpose(1, 2).contiguous()
        by_block = query.split([len(mask) for _, mask in self._blocks], 2)
        outputs = [
            attend(queries, key.index_select(2, keys), value.index_select(2, keys), mask, **options)
            for queries, (keys, mask) in zip(by_block, self._blocks, strict=True)
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


class FlexTreeAttention:
    """The same in one fused kernel, whose mask has an entry for each pair of 128-node blocks."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        from torch.nn.attention.flex_attention import BlockMask

        count = -(-len(tree) // _FLEX_BLOCK)
        ends = torch.tensor(np.pad(tree.ends, (0, -len(tree) % _FLEX_BLOCK)), device=device)
        by_block, keys = ends.view(count, _FLEX_BLOCK), torch.arange(count, device=device)
        queries = keys[:, None]
        some = (keys <= queries) & (queries * _FLEX_BLOCK < by_block.amax(1))
        every = (keys < queries) & ((queries + 1) * _FLEX_BLOCK <= by_block.amin(1))
        self.mask = BlockMask.from_kv_blocks(
            *_listed(some & ~every),
            *_listed(every),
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


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many blocks each row has, and their numbers first in the row."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1).int()[None, None], order.int()[None, None]


@cache
def _flex(*, compiled: bool) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True) if compiled else flex_attention


def visibility(queries: Tensor, keys: Tensor, ends: Tensor) -> Tensor:
    """Return which of these nodes may attend to which."""
    return (keys <= queries[:, None]) & (queries[:, None] < ends[keys])


def _forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    rollbook_attention: Attend | None = None,
    **options: Any,
) -> Any:
    if rollbook_attention is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return rollbook_attention(query, key, value, scale), None


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, sdpa_mask)

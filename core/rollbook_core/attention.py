"""An attention implementation for Transformers that hands each layer's work to a callback."""

from collections.abc import Callable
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

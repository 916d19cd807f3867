"""Attention over a prefix tree, and the hook by which a Transformers model is made to use it.

This module registers an attention implementation named "rollbook". A layer that is given the
keyword `rollbook_attention` hands its queries, keys and values to that function, and is otherwise
plain SDPA. Tree attention, context parallelism and the sampler's KV cache all enter there.

A dense mask for a tree would take nodes × nodes memory, nearly all of it for pairs that cannot see
each other. `TreeAttention` and `FlexTreeAttention` both work in blocks and skip those pairs.

Every process that runs a model imports this module, so SDPA's kernels are chosen here too.
"""

import math
from collections.abc import Callable
from functools import cache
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
# Masks take nodes × depth memory, so from this depth on none is kept.
DEEP = 2048
DEEP_BLOCK = 1024
_FLEX_BLOCK = 128
_MASK_ALIGNMENT = 16
# Options by which a layer changes its scores. An `Attend` would ignore them.
_SCORE_OPTIONS = ("softcap", "s_aux", "position_bias")


class TreeAttention:
    """Attention over a prefix tree, a block of nodes at a time, with no nodes × nodes mask.

    In depth-first order, whatever a block's nodes can see before the block lies on the path to
    its first node. So a block attends to that path and itself, and skips the rest of the tree.

    A shallow tree makes its blocks' masks once, for all layers and both passes. A deep tree holds
    one block's mask at a time, so that its memory grows linearly with its depth.
    """

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        nodes: Indices | None = None,
        window: int | None = None,
        block_size: int | None = None,
    ) -> None:
        """Queries are those of `nodes`, by default all. Keys and values are the whole tree's.

        With a `window`, a node sees only that many of its path's last nodes, itself included.
        """
        nodes = np.arange(len(tree)) if nodes is None else nodes
        self._is_causal = tree.is_chain and len(nodes) == len(tree) and window is None
        self._tree, self._window = tree, window
        self._ends = torch.tensor(tree.ends, device=device)
        self._positions = torch.tensor(tree.positions, device=device)
        depth = int(tree.positions.max()) + 1
        self._is_deep = depth > DEEP
        size = max(_SMALLEST_BLOCK[device.type], math.ceil(depth / _BLOCKS_IN_A_PATH[device.type]))
        size = block_size or (min(size, DEEP_BLOCK) if self._is_deep else size)
        consecutive_runs = np.split(nodes, np.flatnonzero(np.diff(nodes) > 1) + 1)
        self.blocks = [
            range(start, min(start + size, run[-1] + 1))
            for run in consecutive_runs
            for start in run[::size].tolist()
        ]
        self._masks: list[Tensor] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._is_causal:
            return _sdpa(query, key, value, scale, is_causal=True).contiguous()
        query, key = query.to(value.dtype), key.to(value.dtype)  # rotary may have widened them
        if self._is_deep:
            output: Tensor = _RecomputedBlocks.apply(self, query, key, value, scale)
            return output
        if not self._masks:
            key_nodes, masks = zip(
                *(self.view_of(b, value.dtype) for b in self.blocks), strict=True
            )
            self._key_nodes, self._masks = torch.cat(key_nodes), list(masks)
        heights, widths = zip(*(mask.shape for mask in self._masks), strict=True)
        keys, values = (gathered(each, self._key_nodes).split(widths, 2) for each in (key, value))
        blocks = zip(query.split(heights, 2), keys, values, self._masks, strict=True)
        return torch.cat([_sdpa(q, k, v, scale, mask) for q, k, v, mask in blocks], dim=1)

    def view_of(self, block: range, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the nodes that a block may see, and its mask over them."""
        depths = self._tree.positions[block.start : block.stop]
        own = torch.arange(block.start, block.stop, device=self._ends.device)
        is_ancestor = self._ends[: block.start] > block.start
        ancestors = is_ancestor.nonzero_static(size=int(depths[0]))[:, 0]
        if self._window:
            ancestors = ancestors[max(0, depths.min() + 1 - self._window) :]
        keys = torch.cat([ancestors, own])
        # Additive and with aligned rows, or SDPA would make each layer a copy that is.
        padded = len(keys) + -len(keys) % _MASK_ALIGNMENT
        mask = torch.zeros((len(own), padded), dtype=dtype, device=own.device)[:, : len(keys)]
        start = 0 if self._window else depths.min()  # all of the block sees what is above it
        hidden = ~visibility(own, keys[start:], self._ends)
        if self._window:
            hidden |= self._positions[keys] <= self._positions[own, None] - self._window
        mask[:, start:].masked_fill_(hidden, -torch.inf)
        return keys, mask


class _RecomputedBlocks(torch.autograd.Function):
    """Saves only the queries, keys and values, and runs each block again for its gradient."""

    @staticmethod
    def forward(
        ctx: Any, tree: TreeAttention, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        ctx.tree, ctx.scale = tree, scale
        ctx.save_for_backward(query, key, value)
        queries, outputs = query.split([len(block) for block in tree.blocks], 2), []
        for block, own in zip(tree.blocks, queries, strict=True):
            nodes, mask = tree.view_of(block, value.dtype)
            outputs.append(_sdpa(own, gathered(key, nodes), gathered(value, nodes), scale, mask))
        return torch.cat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = (each.detach() for each in ctx.saved_tensors)
        heights = [len(block) for block in ctx.tree.blocks]
        parts = zip(ctx.tree.blocks, query.split(heights, 2), grad.split(heights, 1), strict=True)
        # A prompt's keys get a term from every block, too many to add up in bfloat16.
        for_key, for_value = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
        for_queries = []
        for block, own, own_grad in parts:
            nodes, mask = ctx.tree.view_of(block, value.dtype)
            q, k, v = own.detach(), gathered(key, nodes), gathered(value, nodes)
            inputs = q.requires_grad_(), k.requires_grad_(), v.requires_grad_()
            with torch.enable_grad():
                output = _sdpa(*inputs, ctx.scale, mask)
            for_q, for_k, for_v = torch.autograd.grad(output, inputs, own_grad)
            for_queries.append(for_q)
            for_key.index_add_(2, nodes, for_k.float())
            for_value.index_add_(2, nodes, for_v.float())
        return None, torch.cat(for_queries, 2), for_key.to(key), for_value.to(value), None


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    mask: Tensor | None = None,
    *,
    is_causal: bool = False,
) -> Tensor:
    """Return [1, nodes, heads, width], from a kernel that never holds all the scores."""
    repeats = query.shape[1] // key.shape[1]
    if query.is_cuda and repeats > 1:  # the kernel that takes masks and float32 lacks groups
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    width = value.shape[-1]
    if query.is_cpu and width < key.shape[-1]:  # its kernel needs one width, which DeepSeek lacks
        value = torch.nn.functional.pad(value, (0, key.shape[-1] - width))
    is_grouped = query.shape[1] != key.shape[1]
    output = sdpa(query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped)
    return output[..., :width].transpose(1, 2)


def gathered(entries: Tensor, nodes: Tensor) -> Tensor:
    """Nodes come first in memory, as a layer makes them, so that each is copied whole."""
    return entries[0].transpose(0, 1).index_select(0, nodes).transpose(0, 1)[None]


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
    if device.type == "cuda" and not tree.is_chain and tree.positions.max() >= DEEP:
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
    rollbook_sliding_attention: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if rollbook_attention is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if ignored := [name for name in _SCORE_OPTIONS if options.get(name) is not None]:
        raise ValueError(f"its attention takes {ignored[0]}")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if rollbook_sliding_attention and options.get("sliding_window"):
        return rollbook_sliding_attention(query, key, value, scale), None
    return rollbook_attention(query, key, value, scale), None


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, sdpa_mask)
# Torch prefers cuDNN's kernel on recent GPUs. It builds a plan for each new shape, and here nearly
# every batch has one. The flash and the memory-efficient kernels take any shape as it comes.
torch.backends.cuda.enable_cudnn_sdp(False)

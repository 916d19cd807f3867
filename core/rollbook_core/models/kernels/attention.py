"""Attention over a prefix tree, and the hook by which a Transformers model is made to use it.

This module registers an attention implementation named "rollbook". A layer that is given the
keyword `rollbook_attention` hands its queries, keys and values to that function, and is otherwise
plain SDPA. Tree attention, context parallelism and the sampler's KV cache all enter there.

A dense mask for a tree would take nodes × nodes memory, nearly all of it for pairs that cannot see
each other. `Blocks` and `FlexTreeAttention` both work in blocks and skip those pairs. On a CPU,
plain layers take a compiled kernel that needs no mask at all.

Every process that runs a model imports this module, so SDPA's kernels are chosen here too.
"""

import math
from collections.abc import Callable, Collection
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rollbook_core.models.kernels import compiled
from rollbook_core.models.kernels.compiled.attention import CompiledTreeAttention
from rollbook_core.models.prefix_tree import Indices, PrefixTree

NAME = "rollbook"
_SMALLEST_BLOCK = {"cpu": 64, "cuda": 1024}
# Smaller blocks skip more of what is hidden, but each has a copy of its path's keys.
_BLOCKS_IN_A_PATH = {"cpu": 5, "cuda": 1}
# Masks take nodes × depth memory, so from this depth on none is kept.
DEEP = 2048
DEEP_BLOCK = 1024
OWN_CODE_BLOCK = 256  # a model's own code holds all the scores of a block
_FLEX_BLOCK = 128
_MASK_ALIGNMENT = 16
# Options by which a layer changes its scores, and which SDPA cannot express.
_SCORE_OPTIONS = ("softcap", "s_aux", "position_bias")
# From queries, keys, values and a mask, to [1, queries, heads, width].
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


class LayerOptions(NamedTuple):
    """How one layer attends."""

    scale: float
    window: int | None = None  # a token sees this many, itself included
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, a score that takes weight and has no value
    own_code: Kernel | None = None  # given if SDPA cannot do what the layer does

    @property
    def kind(self) -> str:
        return "sliding_attention" if self.window else "full_attention"


# From [1, heads, nodes, width] queries, keys and values, to [1, nodes, heads, width].
Attend = Callable[[Tensor, Tensor, Tensor, LayerOptions], Tensor]


class TreeAttention:
    """Attention over a prefix tree, for every layer of one pass. Like layers share their masks."""

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        nodes: Indices | None = None,
        two_way_layers: Collection[str] = (),
    ) -> None:
        """Queries are those of `nodes`, by default all. Keys and values are the whole tree's.

        In the kinds of layer that `two_way_layers` names, a picture's tokens all see each other.
        """
        self._tree, self._device, self._nodes = tree, device, nodes
        self._two_way_layers = two_way_layers if tree.pictures else ()
        self._blocks: dict[tuple[int | None, bool, bool], Blocks] = {}
        self._depth = tree.depth
        # For layers of plain attention. It has no backward pass on a CPU.
        self.uses_flex = device.type == "cuda" and nodes is None and self._depth > DEEP

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerOptions) -> Tensor:
        tree, nodes = self._tree, self._nodes
        window = layer.window if layer.window and layer.window < self._depth else None
        two_way, has_own_code = layer.kind in self._two_way_layers, layer.own_code is not None
        if not (window or two_way or has_own_code):
            if _suits_compiled(key, value):
                return self._compiled(query, key, value, layer.scale)
            if tree.is_chain and query.shape[2] == len(tree):
                return _sdpa(query, key, value, layer.scale, is_causal=True).contiguous()
            if self.uses_flex:
                return self._flex(query, key, value, layer)
        if (kind := (window, two_way, has_own_code)) not in self._blocks:
            size = OWN_CODE_BLOCK if has_own_code else None
            self._blocks[kind] = Blocks(tree, self._device, nodes, window, size, two_way=two_way)
        if layer.own_code:
            return self._blocks[kind].attend_by(layer.own_code, query, key, value)
        return self._blocks[kind].attend(query, key, value, layer.scale)

    @cached_property
    def _compiled(self) -> CompiledTreeAttention:
        every = np.arange(len(self._tree))
        return CompiledTreeAttention(self._tree, every if self._nodes is None else self._nodes)

    @cached_property
    def _flex(self) -> "FlexTreeAttention":
        return FlexTreeAttention(self._tree, self._device)


def _suits_compiled(key: Tensor, value: Tensor) -> bool:
    """It computes in float32, and so cannot keep up with SDPA's bfloat16 on AMX."""
    if key.shape != value.shape or not compiled.takes(value):
        return False
    return value.dtype == torch.float32 or not torch.cpu._is_amx_tile_supported()


class Blocks:
    """A tree's nodes in blocks, which attend one at a time, with no nodes × nodes mask.

    In depth-first order, whatever a block's nodes can see before the block lies on the path to
    its first node. So a block attends to that path and itself, and skips the rest of the tree.

    A shallow tree makes its blocks' masks once, for all layers and both passes. A deep tree holds
    one block's mask at a time, so that its memory grows linearly with its depth.
    """

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        nodes: Indices | None,
        window: int | None,
        size: int | None,
        *,
        two_way: bool,
    ) -> None:
        nodes = np.arange(len(tree)) if nodes is None else nodes
        self._tree, self._window = tree, window
        self._ends = torch.tensor(tree.ends, device=device)
        self._positions = torch.tensor(tree.positions, device=device)
        self._picture_ends = tree.picture_ends() if two_way else None
        self._is_deep = tree.depth > DEEP
        if size is None:
            size = math.ceil(tree.depth / _BLOCKS_IN_A_PATH[device.type])
            size = max(_SMALLEST_BLOCK[device.type], min(size, window or size))
            size = min(size, DEEP_BLOCK) if self._is_deep else size
        consecutive_runs = np.split(nodes, np.flatnonzero(np.diff(nodes) > 1) + 1)
        self.ranges = [
            range(start, min(start + size, run[-1] + 1))
            for run in consecutive_runs
            for start in run[::size].tolist()
        ]
        self._masks: list[Tensor] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key = query.to(value.dtype), key.to(value.dtype)  # rotary may have widened them
        if self._is_deep:
            output: Tensor = _RecomputedBlocks.apply(self, query, key, value, scale)
            return output
        if not self._masks:
            key_nodes, masks = zip(
                *(self.view_of(b, value.dtype) for b in self.ranges), strict=True
            )
            self._key_nodes, self._masks = torch.cat(key_nodes), list(masks)
        heights, widths = zip(*(mask.shape for mask in self._masks), strict=True)
        keys, values = (gathered(each, self._key_nodes).split(widths, 2) for each in (key, value))
        blocks = zip(query.split(heights, 2), keys, values, self._masks, strict=True)
        return torch.cat([_sdpa(q, k, v, scale, mask) for q, k, v, mask in blocks], dim=1)

    def attend_by(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """A kernel that would keep its scores for the backward pass is run again there."""

        # Keys and values are no arguments, or offloading would copy them for each block.
        def attend(block: range, queries: Tensor) -> Tensor:
            nodes, mask = self.view_of(block, value.dtype)
            return kernel(queries, gathered(key, nodes), gathered(value, nodes), mask[None, None])

        parts = zip(self.ranges, query.split([len(block) for block in self.ranges], 2), strict=True)
        if len(self.ranges) == 1 or not torch.is_grad_enabled():
            return torch.cat([attend(*part) for part in parts], dim=1)
        return torch.cat([checkpoint(attend, *part, use_reentrant=False) for part in parts], dim=1)

    def view_of(self, block: range, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the nodes that a block may see, and its mask over them."""
        depths, device = self._tree.positions[block.start : block.stop], self._ends.device
        own = torch.arange(block.start, block.stop, device=device)
        is_ancestor = self._ends[: block.start] > block.start
        ancestors = is_ancestor.nonzero_static(size=int(depths[0]))[:, 0]
        if self._window:
            ancestors = ancestors[max(0, depths.min() + 1 - self._window) :]
        stop = block.stop if self._picture_ends is None else self._picture_ends[block[-1]]
        keys = torch.cat([ancestors, torch.arange(block.start, stop, device=device)])
        # Additive and with aligned rows, or SDPA would make each layer a copy that is.
        padded = len(keys) + -len(keys) % _MASK_ALIGNMENT
        mask = torch.zeros((len(own), padded), dtype=dtype, device=device)[:, : len(keys)]
        start = 0 if self._window else depths.min()  # all of the block sees what is above it
        visible = visibility(own, keys[start:], self._ends)
        if self._picture_ends is not None:
            ends = torch.tensor(self._picture_ends[block.start : block.stop], device=device)
            visible |= (own[:, None] < keys[start:]) & (keys[start:] < ends[:, None])
        if self._window:
            visible &= self._positions[keys] > self._positions[own, None] - self._window
        mask[:, start:].masked_fill_(~visible, -torch.inf)
        return keys, mask


class _RecomputedBlocks(torch.autograd.Function):
    """Saves only the queries, keys and values, and runs each block again for its gradient."""

    @staticmethod
    def forward(
        ctx: Any, blocks: Blocks, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(query, key, value)
        queries, outputs = query.split([len(block) for block in blocks.ranges], 2), []
        for block, own in zip(blocks.ranges, queries, strict=True):
            nodes, mask = blocks.view_of(block, value.dtype)
            outputs.append(_sdpa(own, gathered(key, nodes), gathered(value, nodes), scale, mask))
        return torch.cat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = (each.detach() for each in ctx.saved_tensors)
        heights = [len(block) for block in ctx.blocks.ranges]
        parts = zip(ctx.blocks.ranges, query.split(heights, 2), grad.split(heights, 1), strict=True)
        # A prompt's keys get a term from every block, too many to add up in bfloat16.
        for_key, for_value = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
        for_queries = []
        for block, own, own_grad in parts:
            nodes, mask = ctx.blocks.view_of(block, value.dtype)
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

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerOptions) -> Tensor:
        query, key = query.to(value.dtype), key.to(value.dtype)  # rotary may have widened them
        options = {"block_mask": self.mask, "scale": layer.scale, "enable_gqa": True}
        output: Tensor = _flex(compiled=query.is_cuda)(query, key, value, **options)
        return output.transpose(1, 2).contiguous()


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
    if ignored := [name for name in _SCORE_OPTIONS if options.get(name) is not None]:
        raise ValueError(f"its attention takes {ignored[0]}")
    return rollbook_attention(query, key, value, layer_options(query, options)), None


def layer_options(query: Tensor, options: dict[str, Any]) -> LayerOptions:
    """Read the keywords by which a layer describes itself to FlashAttention."""
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = options.get("sliding_window") or None
    return LayerOptions(scale, window, options.get("softcap"), options.get("s_aux"))


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, sdpa_mask)
# Torch prefers cuDNN's kernel on recent GPUs. It builds a plan for each new shape, and here nearly
# every batch has one. The flash and the memory-efficient kernels take any shape as it comes.
torch.backends.cuda.enable_cudnn_sdp(False)

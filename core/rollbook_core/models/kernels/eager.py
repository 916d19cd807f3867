"""A model's own attention code, run on a prefix tree a block at a time.

Some attention is more than SDPA can express: Gemma 2 caps its scores, and gpt-oss adds sinks.
Transformers runs those in plain tensor code, which keeps all nodes × nodes scores for the backward
pass. Here the same code gets one block of queries and that block's path, and runs again for its
gradient, so that memory grows linearly with a row's length.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from rollbook_core.models.kernels.attention import TreeAttention, gathered
from rollbook_core.models.prefix_tree import PrefixTree

NAME = "rollbook_eager"
BLOCK = 256
# A layer's own code: from queries, keys, values and a mask, to [1, queries, heads, width].
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
Attend = Callable[[Tensor, Tensor, Tensor, Kernel], Tensor]


class EagerTreeAttention:
    def __init__(self, tree: PrefixTree, device: torch.device, window: int | None = None) -> None:
        self._tree = TreeAttention(tree, device, window=window, block_size=BLOCK)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        # Keys and values are no arguments, or offloading would copy them for each block.
        def attend(block: range, queries: Tensor) -> Tensor:
            nodes, mask = self._tree.view_of(block, value.dtype)
            return kernel(queries, gathered(key, nodes), gathered(value, nodes), mask[None, None])

        blocks = self._tree.blocks
        parts = zip(blocks, query.split([len(block) for block in blocks], 2), strict=True)
        if len(blocks) == 1 or not torch.is_grad_enabled():
            return torch.cat([attend(*part) for part in parts], dim=1)
        return torch.cat([checkpoint(attend, *part, use_reentrant=False) for part in parts], dim=1)


def own_code(module: nn.Module) -> Callable[..., tuple[Tensor, Tensor | None]] | None:
    """Return the attention function of a model or a layer. Older architectures have none."""
    return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)


def _forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    rollbook_attention: Attend | None = None,
    rollbook_sliding_attention: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if (code := own_code(module)) is None:
        raise ValueError(f"{type(module).__name__} has no attention function")
    if rollbook_attention and options.get("position_bias") is not None:
        raise ValueError("its attention takes a bias for the whole row")

    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return code(module, query, key, value, mask, **options)[0]

    if rollbook_sliding_attention and options.get("sliding_window"):
        return rollbook_sliding_attention(query, key, value, kernel), None
    if rollbook_attention:
        return rollbook_attention(query, key, value, kernel), None
    return kernel(query, key, value, attention_mask), None


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, eager_mask)

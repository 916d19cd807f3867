"""The kernels of attention.cpp. Both take [1, heads, tokens, width] projections of one width."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollbook_core.models.kernels.compiled import call
from rollbook_core.models.prefix_tree import Indices, PrefixTree


class CompiledTreeAttention:
    """Each query attends to the path above it. The backward pass makes the scores again."""

    def __init__(self, tree: PrefixTree, nodes: Indices) -> None:
        """Queries are those of `nodes`, which ascend. Keys and values are the whole tree's."""
        parts = nodes, tree.parents(), tree.ends
        self._tree = [torch.tensor(each, dtype=torch.long) for each in parts]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        nodes, parents, _ = self._tree
        if query.shape[::2] != (1, len(nodes)) or key.shape[::2] != (1, len(parents)):
            raise ValueError("its attention does not have a query and a key for each token")
        output: Tensor = _TreeAttention.apply(query, key, value, self._tree, float(scale))
        return output


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: list[Tensor], scale: float
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        _, heads, queries, width = query.shape
        ctx.rest = *tree, queries, heads, key.shape[1], width, scale
        q, k, v = map(_wide_by_token, (query, key, value))
        return call("tree_attention", torch.empty_like(q), q, k, v, *ctx.rest).to(value.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = map(_wide_by_token, ctx.saved_tensors)
        _, size, key_heads, width = k.shape
        for_query = torch.empty_like(q)
        by_head = q.new_zeros(2, key_heads, q.shape[2] // key_heads, size, width)
        tensors = *by_head, grad.float().contiguous(), q, k, v
        call("tree_attention_back", for_query, *tensors, *ctx.rest, size)
        for_key, for_value = by_head.sum(2)[:, None]
        return for_query.transpose(1, 2), for_key, for_value, None, None


def _wide_by_token(states: Tensor) -> Tensor:
    return states.transpose(1, 2).float().contiguous()


def decode_attention(
    projections: Sequence[Tensor], pools: Sequence[Tensor], columns: Tensor, scale: float
) -> Tensor:
    """Add each row's key and value to its reply, and attend to that and to its prompt.

    `pools` are the prompts' keys and values, then the replies'. Each is the start of a contiguous
    [slots, heads, room, width] tensor.
    """
    query, key, value = (each.transpose(1, 2).contiguous() for each in projections)
    _, rows, heads, width = query.shape
    rooms = pools[0].stride(1) // width, pools[2].stride(1) // width
    sizes = rows, heads, key.shape[2], width, *rooms
    out = torch.empty_like(query)
    return call("decode_attention", out, query, key, value, *pools, columns, *sizes, float(scale))

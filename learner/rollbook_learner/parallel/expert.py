"""Expert parallelism: each rank has some experts whole, and tokens travel to them.

The router runs on every rank and picks k experts for each token. Those (token, expert) pairs are
sorted by expert, and an all-to-all sends each pair's state to the rank that has the expert. That
rank runs its experts, and a second all-to-all brings the results back, where they are weighted and
added up by token. The counts are exchanged first, so no token is dropped and nothing is padded.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rollbook_learner.parallel.collectives import ParallelGroup

if TYPE_CHECKING:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts


def experts_in(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def split_experts(experts: "Qwen3MoeExperts", ep: ParallelGroup, tp: ParallelGroup) -> None:
    """Tensor-parallel ranks split the experts further, as they have the same tokens already."""
    experts.num_experts //= ep.size * tp.size
    for name, weight in list(experts.named_parameters()):
        part = weight.new_empty((experts.num_experts, *weight.shape[1:]))
        setattr(experts, name, nn.Parameter(part, weight.requires_grad))
    experts.forward = partial(_dispatch_and_combine, experts.forward, experts.num_experts, ep, tp)


def _dispatch_and_combine(
    local_experts: Callable[..., Tensor],
    num_local: int,
    ep: ParallelGroup,
    tp: ParallelGroup,
    states: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """Take [tokens, width] states, and each token's [tokens, k] experts with their weights."""
    states, weights = tp.all_reduce_grad(states), tp.all_reduce_grad(weights)
    expert_ids = chosen.flatten()
    pairs = (expert_ids // num_local % tp.size == tp.index).nonzero()[:, 0]
    pairs = pairs[expert_ids[pairs].argsort(stable=True)]
    tokens, expert_ids = pairs // chosen.shape[1], expert_ids[pairs]
    counts = (expert_ids // (num_local * tp.size)).bincount(minlength=ep.size)
    send_counts, receive_counts = counts.tolist(), ep.all_to_all(counts).tolist()

    # One more row, so that a rank which was sent none still has a gradient to reduce.
    rows = nn.functional.pad(
        ep.all_to_all(states[tokens], send_counts, receive_counts), (0, 0, 0, 1)
    )
    local = nn.functional.pad(
        ep.all_to_all(expert_ids % num_local, send_counts, receive_counts), (0, 1)
    )
    results = local_experts(rows, local[:, None], weights.new_ones((len(rows), 1)))[:-1]
    weighted = ep.all_to_all(results, receive_counts, send_counts) * weights.flatten()[pairs, None]
    return tp.all_reduce(torch.zeros_like(states).index_add(0, tokens, weighted.to(states.dtype)))

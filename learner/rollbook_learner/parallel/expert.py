"""Expert parallelism: each rank has some experts whole, and tokens travel to them.

The router runs on every rank and picks k experts for each token. Those (token, expert) pairs are
sorted by expert, and an all-to-all sends each pair's state to the rank that has the expert. That
rank runs its experts, and a second all-to-all brings the results back, where they are weighted and
added up by token. The counts are exchanged first, so no token is dropped and nothing is padded.

Reading those counts is the only time that a layer waits for the device. A token's results are added
in float32 and in a fixed order, which a scatter with repeated indices would not do on a GPU.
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
    (num_tokens, k), device = chosen.shape, chosen.device
    # Number the experts that this tensor-parallel rank deals with, and put all others last.
    owners, ids = chosen.flatten() // num_local, chosen.flatten() % num_local
    num_ours = ep.size * num_local
    keys = torch.where(owners % tp.size == tp.index, owners // tp.size * num_local + ids, num_ours)
    keys, pairs = keys.sort(stable=True)
    sent = torch.searchsorted(keys, torch.arange(num_ours + 1, device=device)).diff()
    received = ep.all_to_all(sent)  # from each rank, for each of this rank's experts
    send_counts, receive_counts = torch.stack([sent, received]).view(2, ep.size, -1).sum(2).tolist()
    pairs = pairs[: sum(send_counts)]
    places = pairs // k, pairs % k

    # Every pair has a place of its own, so the gradient too is added up by a plain sum.
    rows = ep.all_to_all(states[:, None].expand(-1, k, -1)[places], send_counts, receive_counts)
    local = torch.arange(num_ours, device=device) % num_local
    local = local.repeat_interleave(received, output_size=len(rows))
    # One more row, so that a rank which was sent none still has a gradient to reduce.
    rows, local = nn.functional.pad(rows, (0, 0, 0, 1)), nn.functional.pad(local, (0, 1))
    results = local_experts(rows, local[:, None], weights.new_ones((len(rows), 1)))[:-1]
    results = ep.all_to_all(results, receive_counts, send_counts)
    by_token = results.new_zeros((num_tokens, k, results.shape[1])).index_put_(places, results)
    return tp.all_reduce((by_token * weights.float()[..., None]).sum(1)).to(states.dtype)

"""Expert parallelism: each rank has some experts whole, and tokens travel to them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollbook_learner.parallel.axis import Axis


def experts_in(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def split_experts(experts: Any, ep: Axis, tp: Axis) -> None:
    """Tensor-parallel ranks split the experts further, as they have the same tokens already."""
    experts.num_experts //= ep.size * tp.size
    for name, weight in list(experts.named_parameters()):
        part = weight.new_empty((experts.num_experts, *weight.shape[1:]))
        setattr(experts, name, nn.Parameter(part, weight.requires_grad))
    experts.forward = partial(_route, experts.forward, experts.num_experts, ep, tp)


def _route(
    run: Callable[..., Tensor],
    held: int,
    ep: Axis,
    tp: Axis,
    states: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """Take [tokens, width] states, and each token's [tokens, k] experts with their weights."""
    states, weights, wanted = tp.shared(states), tp.shared(weights), chosen.flatten()
    choices = (wanted // held % tp.size == tp.index).nonzero()[:, 0]
    choices = choices[wanted[choices].argsort(stable=True)]
    tokens, wanted = choices // chosen.shape[1], wanted[choices]
    counts = (wanted // (held * tp.size)).bincount(minlength=ep.size)
    sent, received = counts.tolist(), ep.exchange(counts).tolist()

    # One more row, so that a rank which was sent none still has a gradient to reduce.
    rows = nn.functional.pad(ep.exchange(states[tokens], sent, received), (0, 0, 0, 1))
    local = nn.functional.pad(ep.exchange(wanted % held, sent, received), (0, 1))
    results = run(rows, local[:, None], weights.new_ones((len(rows), 1)))[:-1]
    weighed = ep.exchange(results, received, sent) * weights.flatten()[choices, None]
    return tp.total(torch.zeros_like(states).index_add(0, tokens, weighed.to(states.dtype)))

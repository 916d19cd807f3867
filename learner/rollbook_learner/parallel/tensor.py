"""Tensor parallelism: each rank has some heads, MLP columns and vocabulary of every layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from rollbook_learner.parallel.axis import Axis

_BY_COLUMN = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_ROW = ("o_proj", "down_proj")
# Every rank has these whole but runs them on its own heads, so it gets a part of their gradient.
SEEN_IN_PART = (".q_norm.weight", ".k_norm.weight")


def split_layer(layer: nn.Module, mesh: Any) -> None:
    plan: dict[str, Any] = {}
    for name, module in layer.named_modules():
        if (kind := name.rpartition(".")[2]) not in (*_BY_COLUMN, *_BY_ROW):
            continue
        # The adapter's other matrix stays whole, and so does its gradient.
        half = "lora_B" if kind in _BY_COLUMN else "lora_A"
        linears = [".base_layer", f".{half}.default"] if hasattr(module, half) else [""]
        style = ColwiseParallel if kind in _BY_COLUMN else RowwiseParallel
        plan |= {name + linear: style() for linear in linears}
    parallelize_module(layer, mesh, plan, src_data_rank=None)


def split_vocabulary(embedding: Any, head: Any, mesh: Any) -> None:
    """After this the head makes the logits of this rank's tokens alone."""
    axis, is_tied = Axis.of(mesh), embedding.weight is head.weight
    for module in (embedding, head):
        part = distribute_tensor(module.weight.detach(), mesh, [Shard(0)], src_data_rank=None)
        module.weight = nn.Parameter(part, module.weight.requires_grad)
    if is_tied:
        head.weight = embedding.weight
    embedding.forward = partial(_embed, embedding, axis)
    head.forward = lambda states: nn.functional.linear(axis.shared(states), head.weight.to_local())


def own_tokens(tokens: Tensor, width: int, axis: Axis) -> tuple[Tensor, Tensor]:
    """Return the tokens' places in this rank's part of the vocabulary, and which are in it."""
    places = tokens - axis.index * width
    inside = (places >= 0) & (places < width)
    return places.where(inside, 0), inside


def _embed(embedding: Any, axis: Axis, tokens: Tensor) -> Tensor:
    weight, padding = embedding.weight.to_local(), embedding.padding_idx
    places, inside = own_tokens(tokens, len(weight), axis)
    is_ours = padding is not None and padding // len(weight) == axis.index
    found = nn.functional.embedding(places, weight, padding % len(weight) if is_ours else None)
    return axis.total(torch.where(inside[..., None], found, 0))

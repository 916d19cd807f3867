"""Tensor parallelism: each rank has some heads, MLP columns and vocabulary of every layer.

The projections into attention and into the MLP are split by output column, and those out of them by
input row, so each block's parts are added up once. The embeddings and the head are split by token
id, and logprobs.py takes log-probs from those parts without gathering the logits.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from rollbook_learner.parallel.collectives import ParallelGroup

_BY_COLUMN = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_ROW = ("o_proj", "down_proj")
# Every rank has these whole but runs them on its own heads, so it gets a part of their gradient.
PARTIAL_GRADIENTS = (".q_norm.weight", ".k_norm.weight")


def split_layer(layer: nn.Module, mesh: DeviceMesh) -> None:
    plan: dict[str, ParallelStyle] = {}
    for name, module in layer.named_modules():
        if (kind := name.rpartition(".")[2]) not in (*_BY_COLUMN, *_BY_ROW):
            continue
        # The adapter's other matrix stays whole, and so does its gradient.
        half = "lora_B" if kind in _BY_COLUMN else "lora_A"
        linears = [".base_layer", f".{half}.default"] if hasattr(module, half) else [""]
        style = ColwiseParallel if kind in _BY_COLUMN else RowwiseParallel
        plan |= {name + linear: style() for linear in linears}
    parallelize_module(layer, mesh, plan, src_data_rank=None)


def split_vocabulary(embedding: nn.Module, head: nn.Module, mesh: DeviceMesh) -> None:
    """After this the head makes the logits of this rank's tokens alone."""
    tp, is_tied = ParallelGroup.of(mesh), embedding.weight is head.weight
    for module in (embedding, head):
        weight = module.get_parameter("weight")
        part = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
        module.weight = nn.Parameter(part, weight.requires_grad)
    if is_tied:
        head.weight = embedding.weight
    embedding.forward = partial(_embed, embedding, tp)
    head.forward = lambda states: nn.functional.linear(
        tp.all_reduce_grad(states), _local_weight(head)
    )


def local_token_ids(tokens: Tensor, width: int, tp: ParallelGroup) -> tuple[Tensor, Tensor]:
    """Return the tokens' ids within this rank's part of the vocabulary, and which are in it."""
    local_ids = tokens - tp.index * width
    inside = (local_ids >= 0) & (local_ids < width)
    return local_ids.where(inside, 0), inside


def _local_weight(module: nn.Module) -> Tensor:
    assert isinstance(module.weight, DTensor)
    return module.weight.to_local()


def _embed(embedding: nn.Module, tp: ParallelGroup, tokens: Tensor) -> Tensor:
    assert isinstance(embedding, nn.Embedding)
    weight, padding = _local_weight(embedding), embedding.padding_idx
    local_ids, inside = local_token_ids(tokens, len(weight), tp)
    local_padding = None
    if padding is not None and padding // len(weight) == tp.index:
        local_padding = padding % len(weight)
    found = nn.functional.embedding(local_ids, weight, local_padding)
    return tp.all_reduce(torch.where(inside[..., None], found, 0))

"""Gradient checkpointing and activation offloading, which trade time for memory."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rollbook_core.models.layers import decoder_layers

_MIN_OFFLOAD_NUMEL = 1024


def recompute_layers(model: PreTrainedModel) -> None:
    """Transformers' own switch needs training mode, which would also turn dropout on."""
    marked = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    for layer in {*decoder_layers(model), *marked}:  # the marked ones include a vision encoder's
        layer.forward = partial(_recomputed, layer.forward)


def offloading() -> saved_tensors_hooks:
    """Like `save_on_cpu`, but weights stay: they are on the device anyway."""

    def offload(value: Tensor) -> tuple[torch.device, Tensor]:
        is_weight = isinstance(value, nn.Parameter) or isinstance(value._base, nn.Parameter)
        if is_weight or type(value) is not Tensor or value.numel() < _MIN_OFFLOAD_NUMEL:
            return value.device, value
        # Attention kernels rely on their inputs' strides, which only a dense tensor's copy keeps.
        if not value.permute(value.dim_order()).is_contiguous():
            return value.device, value
        copy = torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, pin_memory=value.is_cuda
        )
        return value.device, copy.copy_(value.detach(), non_blocking=True)

    return saved_tensors_hooks(offload, lambda kept: kept[1].to(kept[0], non_blocking=True))


def _recomputed(forward: Callable[..., object], *arguments: object, **options: object) -> object:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)

"""Trading time for the memory that a backward pass needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

_SMALLEST_OFFLOAD = 1024  # numbers


def recompute_layers(model: Any) -> None:
    """Transformers' own switch needs training mode, which would also turn dropout on."""
    kinds = getattr(model, "_no_split_modules", None) or ()
    for module in model.modules():
        if type(module).__name__ in kinds:
            module.forward = partial(_recomputed, module.forward)


def offloading() -> saved_tensors_hooks:
    """Like `save_on_cpu`, but weights stay: they are on the device anyway."""

    def put_away(value: Tensor) -> tuple[torch.device, Tensor]:
        is_weight = isinstance(value, nn.Parameter) or isinstance(value._base, nn.Parameter)
        if is_weight or type(value) is not Tensor or value.numel() < _SMALLEST_OFFLOAD:
            return value.device, value
        # Attention kernels rely on their inputs' strides, which only a dense tensor's copy keeps.
        if not value.permute(value.dim_order()).is_contiguous():
            return value.device, value
        options: dict[str, Any] = {"dtype": value.dtype, "pin_memory": value.is_cuda}
        copy = torch.empty_strided(value.shape, value.stride(), **options)
        return value.device, copy.copy_(value.detach(), non_blocking=True)

    return saved_tensors_hooks(put_away, lambda kept: kept[1].to(kept[0], non_blocking=True))


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)

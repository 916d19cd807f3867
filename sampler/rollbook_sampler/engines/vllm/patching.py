"""Applying a patch to the model inside a vLLM worker, through the model's own weight loader."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.checkpoint_weight_patch import (
    CheckpointWeightPatch,
    load_checkpoint_weight_patches,
)

from rollbook_core.weights.model_files import ModelFiles
from rollbook_core.weights.patches import Change, Changes

_PLAIN_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
# Their hooks after loading deal with quantisation scales, and not with weights.
_IDLE_HOOKS = ("Attention", "MMEncoderAttention", "MoERunner")


def why_no_patches(model: nn.Module) -> str | None:
    """A patch goes straight into the parameters, so nothing may be derived from them."""
    for name, module in model.named_modules():
        if isinstance(module, QuantizeMethodBase):  # it is judged with the layer that it serves
            continue
        method = getattr(module, "quant_method", None)
        if backend := getattr(method, "unquantized_backend", None):  # of experts
            is_plain = backend.name == "TRITON"
        else:
            is_plain = method is None or type(method).__name__ in _PLAIN_METHODS
        derives = hasattr(module, "process_weights_after_loading")
        if type(module).__name__ in _IDLE_HOOKS:
            derives = getattr(module, "_fse_fuse_gate", False)  # a copy of the router's weights
        if derives or not is_plain:
            return f"vLLM processes the weights of {name or 'this model'} as it loads them."
    return None


def apply_patch(model: nn.Module, changes: Changes, base: ModelFiles) -> str | None:
    """Return why not, if the model's loader does more than copy."""
    device = next(model.parameters()).device
    try:
        for change in changes:
            patches = list(_as_stored(change, base, device))
            with _NansAssignNothing():
                load_checkpoint_weight_patches(model, patches, validate_unique_indices=False)
    except Exception as error:  # noqa: BLE001 - whatever it was, a whole load may still work
        return f"vLLM's loader refused a patch: {error!r}"
    return None


class _NansAssignNothing(TorchFunctionMode):
    """NaN marks an unchanged number. vLLM heeds that in `copy_`, but Mamba's loader assigns."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__setitem__ and isinstance(args[2], Tensor):
            target, index, values = args[0], args[1], args[2].to(args[0])
            args = target, index, values.where(~values.isnan(), target[index])
        return func(*args, **kwargs or {})


def _as_stored(
    change: Change, base: ModelFiles, device: torch.device
) -> Iterator[CheckpointWeightPatch]:
    positions, values = change.positions.to(device), change.values.to(device)
    if key := base.stored_name(change.name):
        yield CheckpointWeightPatch(key, tuple(change.shape), values.dtype, values, positions)
        return
    # Converting moves numbers about, so the changed ones are found again among NaNs.
    marked = values.new_full(change.shape, torch.nan).put_(positions, values)
    for key, tensor in base.as_stored({change.name: marked}).items():
        flat = tensor.reshape(-1)
        found = flat.isnan().logical_not_().nonzero()[:, 0]
        yield CheckpointWeightPatch(key, tuple(tensor.shape), flat.dtype, flat[found], found)

"""Applying a patch to the model inside a vLLM worker, through the model's own weight loader.

Only the loader knows where a stored tensor goes: into which fused parameter, and which slice of it
on this rank. So it is given a stand-in on the meta device, of which it takes views as usual. Where
it would copy a view, the view's offset and strides say which changed numbers fall within it, and
just those are written. The cost thus follows the size of the patch, and not that of the model.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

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
            stored = list(_as_stored(change, base, device))
            with torch.no_grad(), _SparseCopies(stored) as copies:
                cast(Any, model).load_weights(iter(copies.stand_ins))
    except Exception as error:  # noqa: BLE001 - whatever it was, a whole load may still work
        return f"vLLM's loader refused a patch: {error!r}"
    return None


class _SparseCopies(TorchFunctionMode):
    def __init__(self, changes: Sequence[Change]) -> None:
        self.stand_ins = [(c.name, c.values.new_empty(c.shape, device="meta")) for c in changes]
        storages = (each.untyped_storage() for _, each in self.stand_ins)
        self._changes = dict(zip(storages, changes, strict=True))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.copy_ and args[1].is_meta:
            return self._copy(args[0], args[1])
        if func is Tensor.__setitem__ and isinstance(args[2], Tensor) and args[2].is_meta:
            return self._copy(args[0][args[1]], args[2])  # as Mamba's loader does
        if func in (Tensor.contiguous, Tensor.to) and args[0].is_meta:
            return args[0]
        return func(*args, **kwargs or {})

    def _copy(self, target: Tensor, view: Tensor) -> Tensor:
        if (change := self._changes.get(view.untyped_storage())) is None:
            raise ValueError("it computes with the weights before it stores them")
        if target.numel() != view.numel():
            raise ValueError("it broadcasts a weight")
        positions, values = change.positions, change.values
        if not (view.is_contiguous() and view.numel() == math.prod(change.shape)):
            positions, inside = _positions_in(view, positions)
            positions, values = positions[inside], values[inside]
        return target.put_(positions.to(target.device), values.to(target))


def _positions_in(view: Tensor, stored: Tensor) -> tuple[Tensor, Tensor]:
    """Return where positions of its storage lie in the flattened view, and which lie in it."""
    rest = stored - view.storage_offset()
    positions, inside = torch.zeros_like(rest), rest >= 0
    for dim in sorted(range(view.ndim), key=view.stride, reverse=True):
        if view.shape[dim] > 1:
            index, rest = rest // view.stride(dim), rest % view.stride(dim)
            inside &= index < view.shape[dim]
            positions += index * math.prod(view.shape[dim + 1 :])
    return positions, inside & (rest == 0)


def _as_stored(change: Change, base: ModelFiles, device: torch.device) -> Iterator[Change]:
    positions, values = change.positions.to(device), change.values.to(device)
    if key := base.stored_name(change.name):
        yield Change(key, change.shape, positions, values)
        return
    # Converting moves numbers about, so the changed ones are found again among NaNs.
    marked = values.new_full(change.shape, torch.nan).put_(positions, values)
    for key, tensor in base.as_stored({change.name: marked}).items():
        flat = tensor.reshape(-1)
        found = flat.isnan().logical_not_().nonzero()[:, 0]
        yield Change(key, tensor.shape, found, flat[found])

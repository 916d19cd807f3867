"""Linear layers on the kernels that beat torch's default float32 BLAS on x86 CPUs.

A large layer is switched to oneDNN. Weights that will not change can also be prepacked, which is to
keep a second copy in the layout that the kernel reads fastest. If their values fit in 16 bits, that
copy is FBGEMM's float16, while the arithmetic stays in float32.
"""

import platform
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

Matmul = Callable[[Tensor], Tensor]
# Below this many weights, the call costs more than the faster kernel saves.
_SMALLEST_WEIGHT = 1 << 16
_TYPICAL_ROWS = 32
# FBGEMM's writes to a vocabulary-wide result miss the cache, and powers of two collide in it.
_WIDEST_BLOCK = 4000
_PACKED_INPUTS = 512  # FBGEMM pads a layer's inputs to a multiple of this
# A learner packs a second copy of its frozen weights, so only of a model this small.
MOST_BYTES_PACKED_TO_TRAIN = 2 << 30


def speed_up_linears(model: nn.Module, *, constant: bool) -> None:
    """Switch a model's large layers over.

    `constant` weights are also prepacked, in a copy. Call this again after changing them.
    """
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return
    for module in model.modules():
        if type(module) is nn.Linear and _is_worth_switching(module.weight):
            module.__class__ = OneDnnLinear
        if constant and isinstance(module, OneDnnLinear):
            weight = module.weight.detach()
            prepack = _prepack_fp16 if _fits_half(weight) else _prepack_fp32
            module.packed = prepack(weight)


def pack_frozen_linears(model: nn.Module) -> None:
    """Prepack, for both passes, the switched layers that are not trained."""
    layers = list(_frozen(model))
    if sum(layer.weight.nbytes for layer in layers) <= MOST_BYTES_PACKED_TO_TRAIN:
        for layer in layers:
            if _fits_half(layer.weight):
                layer.packed = _prepack_fp16(layer.weight)
                layer.packed_back = _prepack_fp16(layer.weight.T)


def half_packed_bytes(outputs: int, inputs: int) -> int:
    """Return the size of a layer's 16-bit copy for the forward pass."""
    is_switched = outputs * inputs >= _SMALLEST_WEIGHT
    return 2 * outputs * (inputs + -inputs % _PACKED_INPUTS) if is_switched else 0


class OneDnnLinear(nn.Linear):
    packed: Matmul | None = None
    packed_back: Matmul | None = None

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu") or not input.numel():
            return super().forward(input)
        if torch.is_grad_enabled():
            output: Tensor = _Linear.apply(input, self.weight, self.packed, self.packed_back)
        else:
            output = self.packed(input) if self.packed else _linear(input, self.weight)
        return output if self.bias is None else output + self.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, packed: Matmul | None, back: Matmul | None
    ) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        ctx.back = back
        return packed(inputs) if packed else _linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, *_ = ctx.needs_input_grad
        back = ctx.back or partial(_linear, weight=weight.T)
        return (
            back(grad) if for_inputs else None,
            grad.flatten(0, -2).T @ inputs.flatten(0, -2) if for_weight else None,
            None,
            None,
        )


def _linear(inputs: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return output


def _prepack_fp32(weight: Tensor) -> Matmul:
    return partial(_linear, weight=torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS))


def _prepack_fp16(weight: Tensor) -> Matmul:
    """Store 16-bit weights and compute in float32. Decoding waits on memory, so this halves it."""
    operators = torch.ops.quantized
    blocks = [operators.linear_prepack_fp16(w.contiguous()) for w in weight.split(_WIDEST_BLOCK)]
    multiply = operators.linear_dynamic_fp16.default
    if len(blocks) == 1:
        return lambda inputs: multiply(inputs, blocks[0])
    return lambda inputs: torch.cat([multiply(inputs, block) for block in blocks], -1)


def _fits_half(weight: Tensor) -> bool:
    """Whether 16 bits lose less than float32's own rounding, as for a model saved in bfloat16."""
    return _has_half_kernel() and all(
        (block - block.half()).norm() <= 2**-25 * block.norm() for block in weight.split(256)
    )


@cache
def _has_half_kernel() -> bool:
    try:
        return bool(_prepack_fp16(torch.ones(4, 4))(torch.ones(1, 4)).eq(4).all())
    except (AttributeError, RuntimeError):  # no AVX2, or a build without FBGEMM
        return False


def _frozen(model: nn.Module) -> Iterator[OneDnnLinear]:
    layers = (each for each in model.modules() if isinstance(each, OneDnnLinear))
    return (layer for layer in layers if not layer.weight.requires_grad)


def _is_worth_switching(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST_WEIGHT

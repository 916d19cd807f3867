"""Linear layers on the kernels that beat torch's default BLAS on x86 CPUs.

A large layer is switched to oneDNN, where that is faster. One that decodes is also packed, which is
to keep a second copy of its weights in the layout that the kernel reads fastest. If float32 values
fit in 16 bits, that copy is FBGEMM's float16, while the arithmetic stays in float32.

Frozen weights that were saved in bfloat16 need no float32 copy at all. They stay in their file,
which all of a machine's workers map, and a layer widens them for one product at a time.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

Matmul = Callable[[Tensor], Tensor]
# Below this many weights, the call costs more than the faster kernel saves.
SMALLEST_WEIGHT = 1 << 16
_TYPICAL_ROWS = 32
# FBGEMM's writes to a vocabulary-wide result miss the cache, and powers of two collide in it.
_WIDEST_BLOCK = 4000
# Torch's BLAS leaves AVX-512 unused on AMD's CPUs. With AVX2 alone, it beats oneDNN unless packed.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_PACKED_INPUTS = 512  # FBGEMM pads a layer's inputs to a multiple of this


@cache
def has_onednn(dtype: torch.dtype = torch.float32) -> bool:
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def speed_up_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and _is_worth_switching(module.weight):
            module.__class__ = OneDnnLinear


def pack_linears(model: nn.Module) -> None:
    """Pack the switched layers for passes of few rows. Call it again after changing them."""
    for module in model.modules():
        if isinstance(module, OneDnnLinear):
            weight = module.weight.detach()
            narrows = weight.dtype == torch.float32 and _fits_half(weight)
            module.packed = _pack_fp16(weight) if narrows else _pack_as_it_is(weight)


def half_packed_bytes(outputs: int, inputs: int) -> int:
    """Return the size of a float32 layer's 16-bit copy."""
    return 2 * outputs * (inputs + -inputs % _PACKED_INPUTS)


@contextmanager
def linears_built_in(dtype: torch.dtype) -> Iterator[None]:
    """Have Transformers load large linear layers in `dtype`. It follows their empty weights."""
    thread = get_ident()

    def narrowed(module: nn.Module, name: str, weight: Tensor) -> nn.Parameter | None:
        is_ours = get_ident() == thread and type(module) is nn.Linear and name == "weight"
        if is_ours and weight.is_meta and weight.numel() >= SMALLEST_WEIGHT:
            return nn.Parameter(weight.to(dtype))
        return None

    with register_module_parameter_registration_hook(narrowed):  # type: ignore[arg-type]
        yield


def widen_linears(model: nn.Module, head: nn.Module | None) -> None:
    """Make the layers that were built in 16 bits compute in float32."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.itemsize < 4:
            if module is head:  # which is run a few rows at a time, too often to be widened anew
                module.float()
            else:
                module.register_buffer("stored", module.weight.detach(), persistent=False)
                del module.weight
                module.__class__ = MappedLinear


class OneDnnLinear(nn.Linear):
    packed: Matmul | None = None

    @property
    def held(self) -> Tensor:
        """The weights in the precision that they are kept in."""
        return self.weight

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() or self.packed is None or not input.numel():
            return linear(input, self.held, self.bias)
        output = self.packed(input)
        return output if self.bias is None else output.add_(self.bias)


class MappedLinear(OneDnnLinear):
    stored: Tensor
    stand_in: Tensor | None = None

    @property
    def held(self) -> Tensor:
        return self.stored

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A float32 copy, so that code that reads it finds an ordinary layer."""
        return self.stored.float() if self.stand_in is None else self.stand_in


@contextmanager
def shapes_only(model: nn.Module) -> Iterator[None]:
    """Spare mapped layers their copies, for code that asks only for a weight's shape and dtype."""
    layers = [each for each in model.modules() if isinstance(each, MappedLinear)]
    try:
        for layer in layers:
            layer.stand_in = torch.tensor(torch.nan).expand_as(layer.stored)
        yield
    finally:
        for layer in layers:
            layer.stand_in = None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's, but narrower weights are widened, and are not kept so for the backward pass."""
    if torch.is_autocast_enabled("cpu") or inputs.dtype != torch.float32 or not inputs.numel():
        return nn.functional.linear(inputs, weight.to(inputs.dtype), bias)
    output: Tensor = _Linear.apply(inputs, weight)
    return output if bias is None else output + bias


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T` in the inputs' precision, outside of autograd."""
    multiply = _onednn if _HAS_AVX512 else nn.functional.linear
    return multiply(inputs, weight.to(inputs.dtype))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight = ctx.needs_input_grad
        return (
            product(grad, weight.T) if for_inputs else None,
            product(grad.flatten(0, -2).T, inputs.flatten(0, -2).T) if for_weight else None,
        )


def _onednn(inputs: Tensor, weight: Tensor) -> Tensor:
    multiply = torch.ops.mkldnn._linear_pointwise.default
    output: Tensor = multiply(inputs, weight, None, "none", [], "")
    return output


def _pack_as_it_is(weight: Tensor) -> Matmul:
    return partial(_onednn, weight=torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS))


def _pack_fp16(weight: Tensor) -> Matmul:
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
        return bool(_pack_fp16(torch.ones(4, 4))(torch.ones(1, 4)).eq(4).all())
    except (AttributeError, RuntimeError):  # no AVX2, or a build without FBGEMM
        return False


def _is_worth_switching(weight: Tensor) -> bool:
    return weight.is_cpu and weight.numel() >= SMALLEST_WEIGHT and has_onednn(weight.dtype)

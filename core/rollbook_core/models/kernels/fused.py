"""Layers that do the work of Transformers' and PEFT's in fewer passes over memory.

On a CPU most call a compiled kernel. They read their sublayers' weights directly, so they are only
for a model that one process holds.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from rollbook_core.models.kernels import compiled
from rollbook_core.models.kernels.compiled import layers as kernels
from rollbook_core.models.kernels.cpu_linear import OneDnnLinear, product

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm


_ROTARY = "apply_rotary_pos_emb"
_SILU = (nn.SiLU, SiLUActivation)


def fuse_layers(model: nn.Module) -> None:
    """Call it again after attaching an adapter."""
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    for module in model.modules():
        forward = type(module).forward
        if "forward" in vars(module):  # it is fused already, or wrapped
            continue
        if type(module) is lora.Linear and _is_plain(module):
            _fuse_adapter(module)
        elif _is_same(forward, LlamaRMSNorm.forward):
            module.forward = partial(_normalised, module)
        elif _is_same(forward, LlamaMLP.forward) and type(module.act_fn) in _SILU:
            module.forward = partial(_gated, module)
        elif _rotates_as_llama(module) and all(each.is_cpu for each in module.parameters()):
            module.forward = _with_compiled_rotary(module)


def _is_same(own: Any, usual: Any) -> bool:
    """Whether it is that very code. Some norms add 1 to the weight, or take a gate."""

    def essence(function: Any) -> object:
        if (code := getattr(inspect.unwrap(function), "__code__", None)) is None:
            return None
        constants = [each for each in code.co_consts if each != function.__doc__]
        return code.co_code, code.co_names, constants, inspect.unwrap(function).__defaults__

    return essence(own) == essence(usual)


def _fuse_adapter(layer: lora.Linear) -> None:
    layer.__class__ = _FusedLora
    up = layer.lora_B["default"].weight
    if up.is_cpu and not up.requires_grad:  # into the order that the kernel reads
        up.data = up.data.T.contiguous().T


def _is_plain(layer: lora.Linear) -> bool:
    return (
        list(layer.lora_A) == ["default"]
        and not layer.lora_variant  # such as DoRA
        and layer.lora_B["default"].bias is None
    )


class _FusedLora(lora.Linear):
    """It has no dropout, as Rollbook's models are never in training mode."""

    def forward(self, inputs: Tensor) -> Tensor:
        if self.disable_adapters or self.merged:
            output: Tensor = super().forward(inputs)
            return output
        base, scale = self.base_layer, self.scaling["default"]
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        if not torch.is_grad_enabled() and _takes_adapter_kernel(inputs, down, up):
            return kernels.add_adapter(base.forward(inputs).contiguous(), inputs, down, up, scale)
        rows = inputs.reshape(-1, inputs.shape[-1])
        if torch.is_grad_enabled() and _is_frozen_on_cpu(base) and len(rows):
            output = _Adapted.apply(rows, base.held, base.bias, down, up, scale)
        else:
            output = base(rows)
            narrow = nn.functional.linear(rows, down.to(rows.dtype))
            output.addmm_(narrow, up.to(output.dtype).T, alpha=scale)
        return output.view(*inputs.shape[:-1], output.shape[-1])


def _takes_adapter_kernel(inputs: Tensor, down: Tensor, up: Tensor) -> bool:
    is_plain = down.dtype == up.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_plain and compiled.takes(inputs)


def _is_frozen_on_cpu(base: nn.Module) -> bool:
    return isinstance(base, OneDnnLinear) and not any(w.requires_grad for w in base.parameters())


class _Adapted(torch.autograd.Function):
    """A frozen layer and its adapter. Both add to one result, in either pass."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        down, up = down.to(rows.dtype), up.to(rows.dtype)
        narrow = product(rows, down)
        ctx.save_for_backward(rows, weight, down, up, narrow)
        ctx.scale = scale
        output = product(rows, weight).addmm_(narrow, up.T, alpha=scale)
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, down, up, narrow = ctx.saved_tensors
        grad, for_rows = grad.contiguous(), None
        for_narrow = product(grad, up.T).mul_(ctx.scale)
        if ctx.needs_input_grad[0]:
            for_rows = product(grad, weight.T).addmm_(for_narrow, down)
        for_down, for_up = product(for_narrow.T, rows.T), product(narrow.T, grad.T).mul_(ctx.scale)
        return for_rows, None, None, for_down, for_up.T, None


def _normalised(layer: "LlamaRMSNorm", inputs: Tensor) -> Tensor:
    weight = layer.weight
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    if not is_trained and weight.shape == inputs.shape[-1:] and compiled.takes(inputs, weight):
        return kernels.rms_norm(inputs, weight, layer.variance_epsilon)
    # CUDA's kernel needs one dtype, and the layer's own result has the wider of the two.
    # CUDA's autocast would make it float32.
    dtype = torch.promote_types(inputs.dtype, weight.dtype)
    with torch.autocast("cuda", enabled=False) if inputs.is_cuda else nullcontext():
        return torch.rms_norm(
            inputs.to(dtype), weight.shape, weight.to(dtype), layer.variance_epsilon
        )


def _gated(layer: "LlamaMLP", inputs: Tensor) -> Tensor:
    gate, up = layer.gate_proj(inputs), layer.up_proj(inputs)
    is_compiled = gate.shape == up.shape and compiled.takes(gate, up)
    hidden = kernels.swiglu(gate, up) if is_compiled else layer.act_fn(gate) * up
    output: Tensor = layer.down_proj(hidden)
    return output


def _with_compiled_rotary(layer: nn.Module) -> Callable[..., object]:
    """Return an attention layer's own code, bound to our function for Transformers' rotary one.

    Transformers' module is left alone, as other models in the process share it.
    """
    own = type(layer).forward
    code = inspect.unwrap(own)
    usual = code.__globals__[_ROTARY]

    def rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, **more: int) -> object:
        fits = all(cos.shape == sin.shape == (1, *each.shape[2:]) for each in (query, key))
        is_plain = fits and len(query) == 1 and not (more or cos.requires_grad)
        if is_plain and compiled.takes(query, key, cos, sin):
            return kernels.rotate(query, cos, sin), kernels.rotate(key, cos, sin)
        return usual(query, key, cos, sin, **more)

    names = code.__globals__ | {_ROTARY: rotated}
    ours = FunctionType(code.__code__, names, None, code.__defaults__, code.__closure__)
    ours.__kwdefaults__ = code.__kwdefaults__

    def forward(attention: nn.Module, *arguments: object, **options: object) -> object:
        # Its decorators deal with a cache, which a call that leaves attention to us never has.
        return (ours if "rollbook_attention" in options else own)(attention, *arguments, **options)

    return partial(forward, layer)  # so that a copy of the layer runs on its own weights


def _rotates_as_llama(layer: nn.Module) -> bool:
    from transformers.models.llama import modeling_llama as llama

    code = inspect.unwrap(type(layer).forward)
    if not type(layer).__name__.endswith("Attention") or _ROTARY not in code.__code__.co_names:
        return False
    names = _ROTARY, "rotate_half"
    return all(_is_same(code.__globals__.get(name), getattr(llama, name)) for name in names)

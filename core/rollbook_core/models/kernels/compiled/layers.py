"""The kernels of layers.cpp, with their gradients, for which each keeps only its inputs.

Where no gradient is wanted they skip autograd, whose call takes longer than a kernel on a few rows.
"""

from typing import Any

import torch
from torch import Tensor

from rollbook_core.models.kernels.compiled import call


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """The weight gets no gradient."""
    run = _RmsNorm.apply if torch.is_grad_enabled() else _rms_norm
    return run(inputs.contiguous(), weight, float(epsilon))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    run = _SwiGlu.apply if torch.is_grad_enabled() else _swiglu
    return run(gate.contiguous(), up.contiguous())


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn [1, heads, tokens, width] states by [1, tokens, width] angles, as Llama does."""
    by_token = states.transpose(1, 2).contiguous()
    run = _Rotate.apply if torch.is_grad_enabled() else _rotate
    return run(by_token, cos.contiguous(), sin.contiguous()).transpose(1, 2)


def add_adapter(output: Tensor, inputs: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Add a float32 adapter's result to a contiguous `output`. It has no gradient."""
    rank, width = down.shape
    sizes = inputs.numel() // width, width, len(up), rank
    tensors = inputs.contiguous(), down.contiguous(), up.T.contiguous()
    return call("add_adapter", output, *tensors, *sizes, float(scale))


def softmax_sums(logits: Tensor) -> Tensor:
    """Return each float32 row's maximum, its log-sum-exp less that, and its entropy."""
    return call(
        "softmax_sums", logits.new_empty(3, len(logits)), logits.contiguous(), *logits.shape
    )


def scaled_exp(logits: Tensor, shifts: Tensor, factors: Tensor) -> Tensor:
    """Return `exp(logits - shifts) * factors`, with a float32 shift and factor for each row."""
    tensors = (each.contiguous() for each in (logits, shifts, factors))
    return call("scaled_exp", logits.new_empty(logits.shape), *tensors, *logits.shape)


def _rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    sizes = inputs.numel() // len(weight), len(weight)
    return call("rms_norm", torch.empty_like(inputs), inputs, weight, *sizes, epsilon)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.epsilon = epsilon
        return _rms_norm(inputs, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        out, sizes = torch.empty_like(inputs), (inputs.numel() // len(weight), len(weight))
        call("rms_norm_back", out, grad.contiguous(), inputs, weight, *sizes, ctx.epsilon)
        return out, None, None


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return call("swiglu", torch.empty_like(gate), gate, up, gate.numel())


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        for_gate, for_up = torch.empty_like(gate), torch.empty_like(up)
        call("swiglu_back", for_gate, for_up, grad.contiguous(), gate, up, gate.numel())
        return for_gate, for_up


def _rotate(states: Tensor, cos: Tensor, sin: Tensor, back: bool = False) -> Tensor:
    return call("rotate", torch.empty_like(states), states, cos, sin, *states.shape[1:], back)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad.contiguous(), cos, sin, back=True), None, None

"""Linear layers on oneDNN, which beats torch's default float32 BLAS on x86 CPUs."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

# Below this many weights, the call costs more than the faster kernel saves.
_SMALLEST_WEIGHT = 1 << 16
_TYPICAL_ROWS = 32


def speed_up_linears(model: nn.Module, *, constant: bool) -> None:
    """Switch a model's large layers over. `constant` weights are also prepacked, in a copy."""
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return
    for module in model.modules():
        if type(module) is nn.Linear and _suits(module.weight):
            module.__class__ = OneDnnLinear
            if constant:
                pack = torch.ops.mkldnn._reorder_linear_weight
                module.packed = pack(module.weight.detach(), _TYPICAL_ROWS)


class OneDnnLinear(nn.Linear):
    packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu") or not input.numel():
            return super().forward(input)
        if not torch.is_grad_enabled():
            return _linear(input, self.weight if self.packed is None else self.packed, self.bias)
        output: Tensor = _Linear.apply(input, self.weight)
        return output if self.bias is None else output + self.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _linear(inputs, weight)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight = context.needs_input_grad
        return (
            _linear(grad, weight.T) if for_inputs else None,
            grad.flatten(0, -2).T @ inputs.flatten(0, -2) if for_weight else None,
        )


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


def _suits(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST_WEIGHT

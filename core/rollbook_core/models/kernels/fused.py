"""Layers that do the work of Transformers' and PEFT's in fewer passes over memory.

They read their sublayers' weights directly, so they are only for a model that one process holds.
"""

from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from peft.tuners import lora
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm


def fuse_layers(model: nn.Module) -> None:
    """Call it again after attaching an adapter."""
    for module in model.modules():
        if type(module) is lora.Linear and _is_plain(module):
            module.__class__ = _FusedLora
        elif type(module).__name__.endswith("RMSNorm") and _is_usual_norm(module):
            module.forward = partial(_normalised, module)


class _FusedLora(lora.Linear):
    """It has no dropout, as Rollbook's models are never in training mode."""

    def forward(self, inputs: Tensor) -> Tensor:
        if self.disable_adapters or self.merged:
            output: Tensor = super().forward(inputs)
            return output
        rows = inputs.reshape(-1, inputs.shape[-1])
        output = self.base_layer(rows)
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        narrow = nn.functional.linear(rows, down.to(rows.dtype))
        output.addmm_(narrow, up.to(output.dtype).T, alpha=self.scaling["default"])
        return output.view(*inputs.shape[:-1], output.shape[-1])


def _is_plain(layer: lora.Linear) -> bool:
    return (
        list(layer.lora_A) == ["default"]
        and not layer.lora_variant  # such as DoRA
        and layer.lora_B["default"].bias is None
    )


def _normalised(layer: "LlamaRMSNorm", inputs: Tensor) -> Tensor:
    # CUDA's kernel needs one dtype, and the layer's own result has the wider of the two.
    # CUDA's autocast would make it float32.
    dtype = torch.promote_types(inputs.dtype, layer.weight.dtype)
    weight = layer.weight.to(dtype)
    with torch.autocast("cuda", enabled=False) if inputs.is_cuda else nullcontext():
        return torch.rms_norm(inputs.to(dtype), weight.shape, weight, layer.variance_epsilon)


def _is_usual_norm(layer: nn.Module) -> bool:
    """Whether it runs Llama's very code. Others add 1 to the weight, or take a gate."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    own, usual = type(layer).forward.__code__, LlamaRMSNorm.forward.__code__
    same = ("co_code", "co_names", "co_consts")
    return all(getattr(own, name) == getattr(usual, name) for name in same)

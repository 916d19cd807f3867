"""Meta init: building a model without its weights, and reading them in a layer at a time.

No rank can hold a large model whole, even for a moment. So the modules are built with no storage
behind their parameters, any adapter is attached, and the engine shards them and allocates only its
own parts. The files are then read one layer after another, and each rank keeps its part of each
tensor.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from rollbook_core.models.causal_lm import load_config
from rollbook_core.weights.model_files import new_model

if TYPE_CHECKING:
    from rollbook_core.models.settings import ModelSettings


def meta_model(
    config: PreTrainedConfig, settings: "ModelSettings", dtype: torch.dtype
) -> PreTrainedModel:
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        model = new_model(config, settings, dtype)
    model.tie_weights()
    return model.eval()


def model_without_weights(
    folder: Path, settings: "ModelSettings", dtype: torch.dtype
) -> PreTrainedModel:
    """Each weight is one number on the CPU, so an adapter can be attached as to the real ones."""
    model = meta_model(load_config(folder, settings), settings, dtype)
    for weight in model.parameters():
        replace_data(weight, torch.zeros((), dtype=weight.dtype).expand(weight.shape))
    return model


def replace_data(weight: nn.Parameter, content: Tensor) -> None:
    """Change a parameter in place, so that tied ones stay tied."""
    torch.utils.swap_tensors(weight, nn.Parameter(content, weight.requires_grad))

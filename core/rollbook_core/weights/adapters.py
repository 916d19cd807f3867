"""What an engine must hold once it has loaded a PEFT adapter."""

from pathlib import Path

import peft
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers import PreTrainedModel

from rollbook_core.models.lora import ADAPTER_WEIGHTS, adapter_tensors
from rollbook_core.weights.checksums import Checksums


def differing_in_adapter(peft_model: PeftModel | None, folder: Path) -> list[str]:
    saved = Checksums.of(load_file(folder / ADAPTER_WEIGHTS).items(), torch.float32)
    return saved.differing(adapter_tensors(peft_model) if peft_model else {})


def scalings(model: PreTrainedModel, folder: Path) -> dict[str, float]:
    """Adapt a model as this folder says, and return what PEFT scales each layer's product by."""
    config = peft.LoraConfig.from_pretrained(str(folder))
    config.base_model_name_or_path = None
    peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    layers = model.named_modules()
    return {name: each.scaling["default"] for name, each in layers if isinstance(each, LoraLayer)}

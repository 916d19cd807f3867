"""LoRA adapters, in PEFT's folder format."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import peft
import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from rollbook_core.errors import ModelError, first_line
from rollbook_core.models.causal_lm import load_model
from rollbook_core.models.kernels.cpu_linear import shapes_only

if TYPE_CHECKING:
    from rollbook_core.models.settings import ModelSettings

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def attach_new_adapter(
    model: PreTrainedModel, settings: "ModelSettings", frozen: str | None = None
) -> PeftModel:
    """Adapt `model` in place, but not modules that match `frozen`. Return PEFT's wrapper."""
    # Llama 4's router is a linear layer to PEFT, which cannot add to the tuple that it returns.
    routers = [
        re.escape(name)
        for name, each in model.named_modules()
        if isinstance(each, torch.nn.Linear) and type(each).__name__.endswith("Router")
    ]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha,
        target_modules=settings.lora_target_modules,
        exclude_modules="|".join(filter(None, [frozen, *routers])) or None,
        use_rslora=settings.use_rslora,
        use_dora=settings.use_dora,
    )
    try:
        return _adapted(model, config)
    except ValueError as error:
        raise ModelError(f"model.lora_target_modules: {first_line(error)}") from error


def attach_saved_adapter(model: PreTrainedModel, folder: Path, *, trainable: bool) -> PeftModel:
    config = peft.LoraConfig.from_pretrained(str(folder))
    config.inference_mode, config.base_model_name_or_path = not trainable, None
    peft_model = _adapted(model, config)
    load_adapter_weights(peft_model, folder)
    return peft_model


def _adapted(model: PreTrainedModel, config: peft.LoraConfig) -> PeftModel:
    reads_weights = config.use_dora or config.init_lora_weights not in (True, False, "gaussian")
    with warnings.catch_warnings(), nullcontext() if reads_weights else shapes_only(model):
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which PEFT sets by itself
        # We exclude a frozen tower whether or not any of its layers is a target.
        warnings.filterwarnings("ignore", "You have passed exclude_modules")
        return peft.get_peft_model(model, config).eval()


@torch.no_grad()
def load_adapter_weights(peft_model: PeftModel, folder: Path) -> None:
    saved, own = load_file(folder / ADAPTER_WEIGHTS), adapter_tensors(peft_model)
    shapes = [{(name, value.shape) for name, value in each.items()} for each in (saved, own)]
    if differing := sorted(shapes[0] ^ shapes[1]):
        raise ModelError(f"The adapter in {folder} does not fit the model, at {differing[0][0]}.")
    for name, value in own.items():
        value.copy_(saved[name])


def save_adapter(peft_model: PeftModel, tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """`tensors` are named as in the model beneath PEFT's wrapper."""
    peft_model.peft_config["default"].save_pretrained(str(folder))
    named = {_saved_name(f"base_model.model.{name}"): value for name, value in tensors.items()}
    save_file(named, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})


@contextmanager
def adapters_off(model: PreTrainedModel) -> Iterator[bool]:
    """Run the model beneath its adapter, and yield whether it has one."""
    # PEFT's own switch also freezes the adapter, which FSDP and DeepSpeed would remember.
    layers = [each for each in model.modules() if isinstance(each, BaseTunerLayer)]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield bool(layers)
    finally:
        for layer in layers:
            layer._disable_adapters = False


def save_merged(
    base: Path, settings: "ModelSettings", adapter: Path, out: Path, dtype: torch.dtype
) -> None:
    model = load_model(base, settings, dtype, torch.device("cpu"))
    attach_saved_adapter(model, adapter, trainable=False).merge_and_unload().save_pretrained(out)


def adapter_tensors(peft_model: PeftModel) -> dict[str, torch.Tensor]:
    """Return the adapter's own tensors by their saved names.

    PEFT's functions for this take a third of a second on a small model, skip names they do not
    know, and can ask the hub about the base model.
    """
    named = peft_model.named_parameters()
    return {_saved_name(name): value.detach() for name, value in named if ".lora_" in name}


def _saved_name(name: str) -> str:
    return name.replace(".default", "").replace("magnitude_vector.weight", "magnitude_vector")

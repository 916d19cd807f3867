"""Which LoRA adapters vLLM can serve beside the model, and the arguments that it needs for them.

vLLM fixes its LoRA layers when it starts, before there is a first version, and passes over in
silence some tensors that have no layer. So an adapter is attached here to the model without its
weights, to see what the learner's will hold. One that vLLM cannot serve whole is merged instead.
"""

import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from accelerate import init_empty_weights
from peft.tuners.lora import LoraLayer
from peft.utils import CONFIG_NAME
from safetensors.torch import load_file, save_file

from rollbook_core.errors import ConfigError
from rollbook_core.models.causal_lm import load_config
from rollbook_core.models.lora import ADAPTER_WEIGHTS, attach_new_adapter
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import BY_MODEL_TYPE, frozen_modules
from rollbook_core.weights.adapters import scalings
from rollbook_core.weights.checksums import checksum, total
from rollbook_core.weights.model_files import ModelFiles, new_model
from rollbook_sampler.engines.vllm.held_weights import layer_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from vllm.lora.request import LoRARequest

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_WRAPPER = "base_model.model."
# Queries, keys and values in one matrix. vLLM's Transformers backend gives it no LoRA layer.
_PACKED_ATTENTION = (".qkv_proj", ".c_attn")


def lora_arguments(folder: Path, settings: ModelSettings, *, on_cpu: bool) -> dict[str, object]:
    """Return the engine arguments for serving the run's adapter; none if it must be merged."""
    if not settings.use_peft:
        return {}
    model = _adapted_model(folder, settings)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, LoraLayer)}
    has_head = isinstance(model.get_output_embeddings(), LoraLayer)
    has_embeddings = isinstance(model.get_input_embeddings(), LoraLayer)
    # PEFT wraps a layer's stacked experts twice: `experts.base_layer` for the gate and up
    # projections, and `experts` for the down projection. vLLM takes both or neither.
    experts = {name for name, each in layers.items() if getattr(each, "num_experts", 1) > 1}
    is_paired = 2 * sum(f"{name}.base_layer" in experts for name in experts) == len(experts)
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    family = BY_MODEL_TYPE.get(model.config.model_type)
    adapts_vision = family is not None and any(re.match(family.tower, name) for name in layers)
    if (
        settings.use_dora
        or adapts_vision
        or has_head  # vLLM then scores no prompt, and so no probe
        or not is_paired
        or any(name.endswith(_PACKED_ATTENTION) for name in layers)
        or (has_experts and on_cpu)  # whose expert kernel takes no LoRA layer
    ):
        if (has_head or has_embeddings) and model.config.get_text_config().tie_word_embeddings:
            raise ConfigError(
                "model.lora_target_modules: for vLLM this adapter has to be merged, which would "
                "change the model's tied embeddings and head together. Adapt neither, or set "
                "sampler.engine=transformers."
            )
        return {}
    rank = max(each.r["default"] for each in layers.values())
    arguments: dict[str, object] = {
        "enable_lora": True,
        "max_lora_rank": _slot_rank(rank, settings),
        "max_loras": 2,  # the second is for requests that finish on the adapter they began with
        "enable_mixed_moe_lora_format": bool(experts),
    }
    if has_embeddings:  # which get a LoRA layer only by name
        leaves = {name.removesuffix(".base_layer").rpartition(".")[2] for name in layers}
        arguments["lora_target_modules"] = sorted(leaves)
    return arguments


def lora_request(number: int, folder: Path) -> "LoRARequest":
    from vllm.lora.request import LoRARequest

    # PEFT stacks the experts' factors. The flag means nothing to an adapter without any.
    return LoRARequest(f"adapter-{number}", number, str(folder), is_3d_lora_weight=True)


class ServedAdapters:
    """One run's adapters as vLLM must be given them, and as it must then hold them."""

    def __init__(self, base: Path, settings: ModelSettings, dtype: torch.dtype) -> None:
        self._files, self._dtype = ModelFiles(base, settings, dtype), dtype
        self._scalings: dict[str, float] = {}
        model, decoder = self._files.model, self._files.model.get_decoder()
        self._decoder = _WRAPPER + next(n for n, each in model.named_modules() if each is decoder)

    def copy(self, adapter: Path, out: Path) -> None:
        """vLLM goes by the names in the model's files, and PEFT by Transformers' modules.

        They differ in Mixtral's experts, and wherever the learner loads only a model's text part.
        """
        out.mkdir()
        shutil.copyfile(adapter / CONFIG_NAME, out / CONFIG_NAME)
        tensors = {self._served_name(key): values for key, values in self._served(adapter).items()}
        save_file(tensors, out / ADAPTER_WEIGHTS)

    def checksums(self, adapter: Path) -> dict[str, int]:
        """By layer. vLLM rounds both matrices, and then scales the second as PEFT would."""
        self._scalings = self._scalings or scalings(self._files.model, adapter)
        parts = defaultdict[str, list[int]](list)
        for key, values in self._served(adapter).items():
            module, _, matrix = key.removeprefix(_WRAPPER).rpartition(".lora_")
            scaling = self._scalings[module] if "B" in matrix else 1
            parts[layer_of(key)].append(checksum(values.to(self._dtype) * scaling, self._dtype))
        return {layer: total(values) for layer, values in parts.items()}

    def _served(self, adapter: Path) -> dict[str, torch.Tensor]:
        """`all-linear` also adapts encoders that no row reaches, which vLLM would not hold."""
        tensors = load_file(adapter / ADAPTER_WEIGHTS)
        return {key: values for key, values in tensors.items() if key.startswith(self._decoder)}

    def _served_name(self, key: str) -> str:
        module = key.removeprefix(_WRAPPER).rpartition(".lora_")[0].removesuffix(".base_layer")
        stored = self._files.stored_module(module)
        # Files that only lack the model's prefix are given it by vLLM too.
        return key if module.endswith(stored) else key.replace(module, stored, 1)


def _adapted_model(folder: Path, settings: ModelSettings) -> "PreTrainedModel":
    config = load_config(folder, settings)
    family = BY_MODEL_TYPE.get(config.model_type)
    with init_empty_weights(include_buffers=False):
        model = new_model(config, settings, torch.float32)
        if settings.adapter:
            scalings(model, Path(settings.adapter))  # which adapts it as that folder says
        else:
            attach_new_adapter(model, settings, frozen_modules(model, settings, family))
    return model


def _slot_rank(rank: int, settings: ModelSettings) -> int:
    """`rank` is twice `lora_r` where two projections are stored as one, as an expert's are."""
    if rank > _RANKS[-1]:
        most = _RANKS[-1] * settings.lora_r // rank
        raise ConfigError(f"model.lora_r: for this model, vLLM serves ranks up to {most}.")
    return next(each for each in _RANKS if each >= rank)

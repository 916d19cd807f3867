"""Which LoRA adapters vLLM can serve beside the model, and the arguments that it needs for them.

vLLM fixes its LoRA layers when it starts, before there is a first version, and passes over in
silence some tensors that have no layer. So an adapter is attached here to the model without its
weights, to see what the learner's will hold. One that vLLM cannot serve whole is merged instead.
"""

import json
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate import init_empty_weights
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from rollbook_core.errors import ConfigError
from rollbook_core.models.causal_lm import load_config, model_class
from rollbook_core.models.lora import ADAPTER_WEIGHTS, attach_new_adapter
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import BY_MODEL_TYPE

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from vllm.lora.request import LoRARequest

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_LAYER = re.compile(r"base_model\.model\.(.+?)(\.base_layer)?\.lora_")
_WITHIN_LAYER = re.compile(r"(?<=\.experts)\..*|\.\w+$")  # a layer's experts count as one layer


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
    adapts_vision = model.config.model_type in BY_MODEL_TYPE and not settings.freeze_vision_modules
    if (
        settings.use_dora
        or adapts_vision
        or has_head  # vLLM then scores no prompt, and so no probe
        or not is_paired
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


def copy_for_vllm(adapter: Path, base: Path, out: Path) -> None:
    """Copy an adapter, with its layers named as in the files of the model at `base`.

    vLLM goes by those names, and PEFT by Transformers' modules. They differ in Mixtral's experts.
    """
    shutil.copytree(adapter, out)
    file = out / ADAPTER_WEIGHTS
    with safe_open(file, "pt") as opened:
        layers = {key: found[1] for key in opened.offset_keys() if (found := _LAYER.match(key))}
    if names := _stored_names(set(layers.values()), base):
        tensors = load_file(adapter / ADAPTER_WEIGHTS)
        for key, layer in layers.items():
            tensors[key.replace(layer, names.get(layer, layer))] = tensors.pop(key)
        save_file(tensors, file)


def _stored_names(layers: set[str], base: Path) -> dict[str, str]:
    """Return the name in the model's files of each layer that has another there."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    model_type = json.loads((base / "config.json").read_bytes())["model_type"]
    conversions = reversed(get_checkpoint_conversion_mapping(model_type) or [])
    undone = [each.reverse_transform() for each in conversions if isinstance(each, WeightRenaming)]
    names = {layer: rename_source_key(f"{layer}.weight", undone, [])[0] for layer in layers}
    names = {layer: key.removesuffix(".weight") for layer, key in names.items()}
    if all(layer == name for layer, name in names.items()):
        return {}
    stored: set[str] = set()
    for file in base.glob("*.safetensors"):
        with safe_open(file, "pt") as opened:
            stored.update(_WITHIN_LAYER.sub("", key) for key in opened.offset_keys())
    return {layer: name for layer, name in names.items() if name != layer and name in stored}


def _adapted_model(folder: Path, settings: ModelSettings) -> "PreTrainedModel":
    config = load_config(folder, settings)
    family = BY_MODEL_TYPE.get(config.model_type)
    with init_empty_weights(include_buffers=False):
        model = model_class(config.model_type).from_config(
            config, trust_remote_code=settings.trust_remote_code
        )
        attach_new_adapter(model, settings, family.frozen_modules(settings) if family else None)
    return model


def _slot_rank(rank: int, settings: ModelSettings) -> int:
    """`rank` is twice `lora_r` where two projections are stored as one, as an expert's are."""
    if rank > _RANKS[-1]:
        most = _RANKS[-1] * settings.lora_r // rank
        raise ConfigError(f"model.lora_r: for this model, vLLM serves ranks up to {most}.")
    return next(each for each in _RANKS if each >= rank)

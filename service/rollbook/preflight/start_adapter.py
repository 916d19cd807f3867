"""A run that goes on training a PEFT adapter, whichever trainer made it.

`with_start_adapter` makes the config say what the adapter is. `adopted` then rewrites the adapter
as the learner would have saved it, so that workers load version 0 like any other version.
"""

import hashlib
import json
import re
import shutil
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from rollbook.config import Config
from rollbook.preflight.start_model import chat_template_in
from rollbook_core.errors import ConfigError, ModelError, first_line
from rollbook_core.models.hub import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    adapter_folder,
    is_local,
    model_folder,
)
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_of
from rollbook_storage.db.columns import JsonObject

if TYPE_CHECKING:
    from peft import PeftModel
    from torch import Tensor
    from transformers import PreTrainedModel

_WRAPPER = "base_model.model."
_SCALING = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
_PLACEMENT = (
    *("target_modules", "target_parameters", "exclude_modules", "fan_in_fan_out"),
    *("layers_to_transform", "layers_pattern"),
)
_NAME_LAYERS = (
    *("target_modules", "target_parameters", "exclude_modules"),
    *("rank_pattern", "alpha_pattern"),
)
# These do not change what a saved adapter computes. Rollbook trains without dropout.
_PASSED_OVER = (
    *("peft_type", "task_type", "peft_version", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "lora_dropout", "init_lora_weights", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
)
_LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")
_SAME_KEYS = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
_DEFAULTS = {"r": 8, "lora_alpha": 8, "use_rslora": False, "use_dora": False}  # PEFT's
_MERGE_IT = "Merge it with PEFT's merge_and_unload, and name the result as model.name."


def with_start_adapter(config: Config) -> Config:
    """Return the config with the adapter's base and LoRA keys, unless it contradicts them."""
    model = config.model
    named = Path(model.name).expanduser()
    if (named / ADAPTER_CONFIG).is_file() and not (named / "config.json").exists():
        model = model.model_copy(update={"adapter": model.name} | _base_of(model, named))
    if model.adapter is None:
        return config
    if "use_peft" in model.model_fields_set and not model.use_peft:
        raise _refusal(model, f"is an adapter, but model.use_peft is false. {_MERGE_IT}")
    if config.extension:
        raise ConfigError(f"model.adapter does not combine with model.{config.extension.key}.")
    folder = adapter_folder(model.adapter)
    saved = _DEFAULTS | _checked_config(model, folder)
    own = {key: saved[theirs] for key, theirs in _SAME_KEYS.items()}
    given = model.model_dump(include=model.model_fields_set)
    # `all-linear` can be compared only with the model at hand.
    if given.get("lora_target_modules") != "all-linear":
        own["lora_target_modules"] = _adapted_layers(model, folder)
        if targets := given.get("lora_target_modules"):
            given["lora_target_modules"] = sorted({each.rpartition(".")[2] for each in targets})
    for key, value in own.items():
        if given.get(key, value) != value:
            raise _refusal(
                model, f"has {key} {json.dumps(value)}. Remove model.{key}, or match it."
            )
    return config.model_copy(update={"model": model.model_copy(update=own | {"use_peft": True})})


def adopted(model: ModelSettings, run_dir: Path) -> ModelSettings:
    """Return a pinned model with a copy of its adapter, in a folder named by what it computes."""
    if model.adapter is None:
        return model
    from rollbook_core.models.lora import save_adapter

    source = adapter_folder(model.adapter)
    _refuse_another_template(model, source)
    peft_model = _fitted(model, source)
    tensors = {
        n: v.detach() for n, v in peft_model.base_model.model.named_parameters() if ".lora_" in n
    }
    model = _with_vision_keys(model, list(tensors))
    (copies := run_dir / "start-model").mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=copies) as scratch:
        save_adapter(peft_model, tensors, made := Path(scratch, "adapter"))
        saved = json.loads((made / ADAPTER_CONFIG).read_bytes())
        with (made / ADAPTER_WEIGHTS).open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256")
        digest.update(json.dumps([saved[key] for key in _SCALING], sort_keys=True).encode())
        if not (copy := copies / f"adapter-{digest.hexdigest()[:16]}").exists():
            shutil.move(made, copy)
    return model.model_copy(update={"adapter": str(copy)})


def _refusal(model: ModelSettings, text: str) -> ConfigError:
    return ConfigError(f"model.adapter: {model.adapter} {text}")


def _base_of(model: ModelSettings, folder: Path) -> JsonObject:
    if model.adapter:
        raise ConfigError(f"model.name: {model.name} is an adapter. Name the base model there.")
    saved = _read_config(folder)
    base = saved.get("base_model_name_or_path")
    if (
        not isinstance(base, str)
        or not base
        or (is_local(base) and not Path(base).expanduser().exists())
    ):
        raise ModelError(
            f"model.name: {model.name} is an adapter, and its base model ({base or 'unnamed'}) is "
            f"not here. Set model.adapter to {model.name}, and model.name to the base."
        )
    revision = None if is_local(base) else saved.get("revision")
    return {"name": base, "revision": model.revision or revision}


def _read_config(folder: Path) -> JsonObject:
    try:
        return dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"Cannot read {folder / ADAPTER_CONFIG}: {first_line(error)}") from None


def _checked_config(model: ModelSettings, folder: Path) -> JsonObject:
    """Return the keys that say what the adapter computes, and refuse any that we would ignore."""
    saved = _read_config(folder)
    if saved.get("peft_type") != "LORA":
        raise _refusal(model, f"has peft_type {saved.get('peft_type')}. Only LORA can be trained.")
    if (start := saved.get("init_lora_weights", True)) not in _LEAVE_THE_BASE_ALONE:
        raise _refusal(model, f"has init_lora_weights {start}, which changed its base. {_MERGE_IT}")
    for key, value in saved.items():
        if key not in (*_SCALING, *_PLACEMENT, *_PASSED_OVER) and value and value != "none":
            text = f"has {key} {json.dumps(value)}, which Rollbook cannot train. {_MERGE_IT}"
            raise _refusal(model, text)
    return {key: saved[key] for key in (*_SCALING, *_PLACEMENT) if saved.get(key) is not None}


def _adapted_layers(model: ModelSettings, folder: Path) -> list[str]:
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, "np") as opened:
            return _last_names(list(opened.keys()))
    except (OSError, SafetensorError) as error:
        raise _refusal(model, f"cannot be read: {first_line(error)}") from None


def _last_names(keys: list[str]) -> list[str]:
    """Return the `lora_target_modules` that would give these tensors."""
    modules = (key.partition(".lora_")[0] for key in keys if ".lora_" in key)
    names = {each.removesuffix(".base_layer").rpartition(".")[2] for each in modules}
    stacked = {"gate_proj", "up_proj", "down_proj"} if "experts" in names else set()
    return sorted(names - {"experts"} | stacked)


def _refuse_another_template(model: ModelSettings, folder: Path) -> None:
    own, base = chat_template_in(folder), chat_template_in(model_folder(model))
    if isinstance(own, str) and not isinstance(base, list) and own.strip() != (base or "").strip():
        raise _refusal(
            model,
            f"has another chat template than {model.name}, whose template the run would use. Put "
            "the adapter's tokenizer files into a copy of the base, or remove them.",
        )


def _fitted(model: ModelSettings, folder: Path) -> "PeftModel":
    """Load the adapter into the model without its weights. Every tensor must find its layer."""
    import peft
    import torch
    from safetensors.torch import load_file

    from rollbook_core.models.layers import unused_by_text
    from rollbook_learner.engines.meta_init import model_without_weights

    base = model_without_weights(model_folder(model), model, torch.float32)
    saved = _checked_config(model, folder)
    if model.lora_target_modules == "all-linear":
        _refuse_fewer_layers(model, folder)
    tensors = load_file(folder / ADAPTER_WEIGHTS)
    if not_text := unused_by_text(base):
        tensors = _named_as_in_whole(base, tensors, saved)
        names = (key.removeprefix(_WRAPPER) for key in tensors)
        if not saved.get("exclude_modules") and not any(re.fullmatch(not_text, n) for n in names):
            saved["exclude_modules"] = not_text  # whose layers may be named like the decoder's
    tensors = _without_base_weights(model, tensors)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what it passes over is refused below
            adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **saved))
            report = peft.set_peft_model_state_dict(adapted, tensors)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise _refusal(model, f"does not fit {model.name}: {cause}") from None
    if odd := [*report.unexpected_keys, *(key for key in report.missing_keys if ".lora_" in key)]:
        raise _refusal(model, f"does not fit {model.name}, at {odd[0].replace('.default', '')}.")
    adapted.peft_config["default"].base_model_name_or_path = None
    return adapted


def _refuse_fewer_layers(model: ModelSettings, folder: Path) -> None:
    import torch

    from rollbook_core.models.layers import unused_by_text
    from rollbook_core.models.lora import attach_new_adapter
    from rollbook_learner.engines.meta_init import model_without_weights

    base = model_without_weights(model_folder(model), model, torch.float32)
    attach_new_adapter(base, model, unused_by_text(base))
    if not set(_last_names([*base.state_dict()])) <= set(own := _adapted_layers(model, folder)):
        text = f"has lora_target_modules {json.dumps(own)}. Remove model.lora_target_modules."
        raise _refusal(model, text)


def _without_base_weights(
    model: ModelSettings, tensors: dict[str, "Tensor"]
) -> dict[str, "Tensor"]:
    """PEFT saves the embeddings too if they are adapted, or if the vocabulary has grown."""
    import torch

    from rollbook_core.weights.model_files import ModelFiles, tensor_aliases

    if whole := [key for key in tensors if ".lora_" not in key]:
        files = ModelFiles(model_folder(model), model, torch.float32)
        first = {each: name for name, all_ in tensor_aliases(files.model).items() for each in all_}
        for key in whole:
            name, theirs = key.removeprefix(_WRAPPER).replace(".base_layer", ""), tensors.pop(key)
            ours = next(files.read([first[name]]))[1] if name in first else None
            if ours is None or not torch.equal(ours.to(theirs.dtype), theirs):
                raise _refusal(model, f"has its own {name}, unlike {model.name}'s. {_MERGE_IT}")
    return tensors


def _named_as_in_whole(
    base: "PreTrainedModel", tensors: dict[str, "Tensor"], saved: JsonObject
) -> dict[str, "Tensor"]:
    """Rename an adapter that was trained on only the text part of a multimodal model."""
    from rollbook_core.models.layers import text_decoder

    decoder = text_decoder(base)
    path = next(name for name, each in base.named_modules() if each is decoder)
    parts = "|".join(name for name, _ in decoder.named_children())

    def renamed(name: str, before: str = "") -> str:
        """In a regex, a name may also start a group or an alternative."""
        return re.sub(rf"(^{before}|[\^(|:])model\\?\.(?=[(?:]*(?:{parts}))", rf"\1{path}.", name)

    for key in _NAME_LAYERS:
        if isinstance(names := saved.get(key), str):
            saved[key] = renamed(names)
        elif isinstance(names, dict):
            saved[key] = {renamed(name): value for name, value in names.items()}
        elif names:
            saved[key] = [renamed(name) for name in names]
    return {renamed(key, re.escape(_WRAPPER)): value for key, value in tensors.items()}


def _with_vision_keys(model: ModelSettings, names: list[str]) -> ModelSettings:
    """All of the adapter is trained, and nothing else is."""
    if (family := family_of(model_folder(model))) is None:
        return model
    frozen = family.frozen_modules(model)
    if clash := frozen and next((name for name in names if re.fullmatch(frozen, name)), None):
        key = "freeze_vision_modules" if model.freeze_vision_modules else "fix_vit"
        raise _refusal(model, f"adapts {clash.partition('.lora_')[0]}. Remove model.{key}.")
    if model.fix_vit or any(re.match(family.tower, name) for name in names):
        return model
    return model.model_copy(update={"freeze_vision_modules": True})

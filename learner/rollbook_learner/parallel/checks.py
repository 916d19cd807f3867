"""Whether a layout fits a model, judged from its config alone."""

import itertools
import math
from typing import TYPE_CHECKING

from rollbook_core.errors import ConfigError
from rollbook_core.models.experts import count_experts
from rollbook_core.models.settings import ModelSettings
from rollbook_learner.parallel.settings import SPLITS, LayoutSettings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Those whose layers we know how to split. FSDP and DeepSpeed alone take any model.
SPLITTABLE = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen2_5_vl", "qwen3_vl", "idefics3")
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_SUGGESTIONS = 6


def check_layout(layout: LayoutSettings, model: ModelSettings, config: "PreTrainedConfig") -> None:
    """Refuse a layout that this model cannot have, and name some that it can."""
    if layout.is_distributed and model.use_dora:
        raise ConfigError("model.use_dora needs a learner of one rank, without DeepSpeed.")
    if (problem := _problem(layout, model, config)) is None:
        return
    fitting = [each for each in _layouts_like(layout) if not _problem(each, model, config)]
    listed = "; ".join(each.describe() for each in fitting[:_SUGGESTIONS])
    raise ConfigError(f"learner.{problem}. These layouts would work: {listed}.")


def _problem(
    layout: LayoutSettings, model: ModelSettings, config: "PreTrainedConfig"
) -> str | None:
    if not layout.splits_model:
        return None
    if config.model_type not in SPLITTABLE:
        return (
            f"{layout.changed(SPLITS)[0]} cannot split a {config.model_type} model, only "
            f"{', '.join(SPLITTABLE)}"
        )
    return _uneven(layout, config) or _unsupported(layout, model, config)


def _uneven(layout: LayoutSettings, config: "PreTrainedConfig") -> str | None:
    text, experts = config.get_text_config(), count_experts(config)
    tp, pp, ep, cp = (getattr(layout, key) for key in SPLITS)
    if ep > 1 and not experts:
        return "ep_size splits experts, and this model has none"
    divisions = [
        ("tp_size", tp, text.num_key_value_heads, "key-value heads"),
        ("tp_size", tp, text.intermediate_size, "MLP columns"),
        ("cp_size × tp_size" if tp > 1 else "cp_size", cp * tp, text.num_attention_heads, "heads"),
        ("pp_size", pp, text.num_hidden_layers, "layers"),
        ("ep_size", ep, experts, "experts"),
        ("tp_size × ep_size" if ep > 1 else "tp_size", ep * tp, experts, "experts"),
    ]
    for keys, size, count, things in divisions:
        if count % size:
            return f"{keys} = {size} does not divide the model's {count} {things}"
    return None


def _unsupported(
    layout: LayoutSettings, model: ModelSettings, config: "PreTrainedConfig"
) -> str | None:
    text = config.get_text_config()
    if layout.cp_size > 1 and getattr(text, "sliding_window", None):
        return "cp_size does not combine with sliding-window attention"
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return f"{layout.changed(SPLITS)[0]} does not combine with LongRoPE position scaling"
    deepstack = len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ()))
    if deepstack > text.num_hidden_layers // layout.pp_size:
        return f"pp_size leaves the first stage fewer than the {deepstack} layers that see pictures"
    if not model.use_peft:
        return None
    names = model.lora_target_modules
    targets = {name.rpartition(".")[2] for name in ([names] if isinstance(names, str) else names)}
    if targets & {"lm_head", "embed_tokens"} and (key := layout.changed(["tp_size", "pp_size"])):
        return f"{key[0]} does not combine with LoRA on the embeddings or the head"
    splits_experts = layout.changed(["ep_size", "tp_size"]) if count_experts(config) else []
    if splits_experts and targets - set(_ATTENTION):
        return (
            f"{splits_experts[0]} splits the experts, so LoRA cannot adapt them. Set "
            f"model.lora_target_modules to [{', '.join(_ATTENTION)}], or change the layout"
        )
    return None


def _layouts_like(layout: LayoutSettings) -> list[LayoutSettings]:
    """Return the layouts of as many ranks, those that keep the most sizes first."""
    ranks, wanted = layout.world_size, [getattr(layout, key) for key in SPLITS]
    divisors = [number for number in range(1, min(ranks, 64) + 1) if ranks % number == 0]
    every = itertools.product(divisors, repeat=len(SPLITS))
    possible = [sizes for sizes in every if ranks % math.prod(sizes) == 0]
    possible.sort(key=lambda sizes: sum(a != b for a, b in zip(sizes, wanted, strict=True)))
    return [
        layout.model_copy(update={"ranks": ranks, **dict(zip(SPLITS, sizes, strict=True))})
        for sizes in possible
    ]

"""What a model's config says of its family and its fast paths. No weight is read.

A worker finds its fast paths by trying them. They depend on the model's code and not on its
weights, so the same trials run here on a narrow copy of the decoder, with random weights.
"""

import logging
from collections.abc import Iterator
from copy import deepcopy

import torch
from transformers import PreTrainedConfig

from rollbook.doctor import Level
from rollbook_core.errors import first_line
from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.experts import count_experts
from rollbook_core.models.layers import text_decoder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import BY_MODEL_TYPE
from rollbook_learner.engines.meta_init import meta_model, replace_data
from rollbook_sampler.engines.transformers.shared_decoder import can_share_prompts

_MOST_WEIGHTS = 300_000_000
_AT_MOST = {
    "vocab_size": 512,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 16,
    "intermediate_size": 16,
    "moe_intermediate_size": 4,
    "shared_expert_intermediate_size": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def describe(config: PreTrainedConfig) -> str:
    kind = config.model_type
    if experts := count_experts(config):
        kind += f", a mixture of {experts} experts"
    if family := BY_MODEL_TYPE.get(config.model_type):
        return f"{family.name} ({kind}). It takes text and pictures."
    if "text_config" in config.sub_configs:
        return f"{kind}. It takes text alone, and its other encoders stay as they are."
    return f"{kind}. It takes text."


def describe_fast_paths(
    config: PreTrainedConfig, model: ModelSettings
) -> Iterator[tuple[Level, str]]:
    try:
        paths = fast_paths(config, model)
    except Exception as error:  # noqa: BLE001 - a model may refuse the narrow sizes in any way
        yield "note", f"Its fast paths are found when a run loads it ({first_line(error)})."
        return
    yield "ok", f"Fast paths: {', '.join(p for p, off in paths.items() if not off) or 'none'}."
    yield from (("note", f"Without {path}: {off}.") for path, off in paths.items() if off)


@torch.no_grad()
def fast_paths(config: PreTrainedConfig, model: ModelSettings) -> dict[str, str | None]:
    """Return what `CausalLM.fast_paths` will be in the Transformers engine, CUDA graphs aside."""
    narrow = meta_model(_narrowed(config), model, torch.float32)
    for weight in narrow.parameters():
        replace_data(weight, torch.zeros(()).expand(weight.shape))
    used = [*text_decoder(narrow).parameters(), *narrow.get_output_embeddings().parameters()]
    if sum(weight.numel() for weight in used) > _MOST_WEIGHTS:
        raise ValueError("it cannot be made small enough to try here")
    random = torch.Generator().manual_seed(0)
    for weight in used:
        noise = 0.1 * torch.randn(weight.shape, generator=random)
        replace_data(weight, noise + (weight.ndim == 1))
    narrow(input_ids=torch.tensor([[1, 2]]))  # or every trial would blame the model's own code
    workers_log = logging.getLogger("rollbook_core.models.fast_paths")
    workers_log.disabled = True
    try:
        lm = CausalLM(narrow)
        can_share_prompts(lm)
    finally:
        workers_log.disabled = False
    return lm.fast_paths


def _narrowed(config: PreTrainedConfig) -> PreTrainedConfig:
    """Keep every layer, window and head size, but few heads and narrow matrices."""
    config = deepcopy(config)
    text = config.get_text_config()
    for key, most in _AT_MOST.items():
        if isinstance(size := getattr(text, key, None), int):
            setattr(text, key, min(size, most))
    text.pad_token_id = 0
    if getattr(text, "is_heterogeneous", False):  # its layers differ in their heads
        text.hidden_size = 16
    elif heads := getattr(text, "num_attention_heads", None):
        is_grouped = (getattr(text, "num_key_value_heads", None) or heads) < heads
        head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
        text.hidden_size, text.num_attention_heads = 2 * head_size, 2
        text.num_key_value_heads = 1 if is_grouped else 2
    return config

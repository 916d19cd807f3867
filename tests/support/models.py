"""Tiny random models of many families, and what the tests share with the self-test."""

from copy import deepcopy

import torch
import transformers

from rollbook.selftest.models import (
    COMMON,
    EOS,
    SPECIAL,
    TEMPLATE,
    VOCABULARY,
    make_adapter,
    make_tokenizer,
    save_model,
)
from rollbook.selftest.reference import load, reference_chosen, reference_logprobs

__all__ = [
    "COMMON",
    "EOS",
    "FAMILIES",
    "MIXERS",
    "SPECIAL",
    "TEMPLATE",
    "VOCABULARY",
    "load",
    "make_adapter",
    "make_config",
    "make_model",
    "make_tokenizer",
    "reference_chosen",
    "reference_logprobs",
]
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    "gpt2": {},
    "gemma2": {"head_dim": 32, "final_logit_softcapping": 2.0, "sliding_window": 512},
    "mistral": {"sliding_window": 6},
    "bloom": {},
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
_DELTA_NET |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 32}
_SLIDING |= {"sliding_window": 6}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 48}
_LONG_ROPE |= {"short_factor": [1.0] * 16, "long_factor": [1.0 + n for n in range(16)]}
# These mix tokens in some other way than plain attention. Only the tests of that take them all.
MIXERS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET
    | FAMILIES["qwen3_moe"]
    | {"shared_expert_intermediate_size": 32},
    "lfm2": FAMILIES["lfm2"],
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8}
    | {"mamba_chunk_size": 16},
    "mamba2": {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    "gemma2": _SLIDING | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 32},
    "gemma3_text": _SLIDING,
    "gemma4_text": _SLIDING
    | {"layer_types": _SLIDING["layer_types"] * 2, "num_hidden_layers": 4}
    | {"num_kv_shared_layers": 2, "global_head_dim": 64}
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    "gpt_oss": _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": {"original_max_position_embeddings": 48, "rope_parameters": _LONG_ROPE},
}


def make_config(family, **changes):
    if family not in ("gemma3", "gemma4"):
        sizes = deepcopy(COMMON | (MIXERS | FAMILIES)[family] | changes)
        if family == "phi3":  # its 16 factors need heads that are 32 wide
            sizes["hidden_size"] = 32 * sizes["num_attention_heads"]
        return transformers.AutoConfig.for_model(family, **sizes)
    # Their decoder is inside a wrapper, beside a vision tower. Gemma 4's last layers borrow keys.
    text = COMMON | {"head_dim": 32, "num_hidden_layers": 4, "sliding_window": 40} | changes
    text["layer_types"] = ["sliding_attention", "full_attention"] * 2
    if family == "gemma4":
        # Its scores are not scaled, so wide random heads would magnify rounding.
        text |= {"num_kv_shared_layers": 2, "head_dim": 8, "global_head_dim": 16}
        text |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 5, "image_size": 32, "patch_size": 8}
    return transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)


def make_model(folder, family="llama", *, seed=0, dtype=torch.float32, **changes):
    return save_model(folder, make_config(family, **changes), seed, dtype)

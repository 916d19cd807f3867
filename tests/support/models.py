"""Tiny random models of many families, and what the tests share with the self-test."""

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


def make_config(family, **changes):
    if family not in ("gemma3", "gemma4"):
        return transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
    # Their decoder is inside a wrapper, beside a vision tower. Gemma 4's last layers borrow keys.
    text = COMMON | {"head_dim": 32, "num_hidden_layers": 4, "sliding_window": 40} | changes
    text["layer_types"] = ["sliding_attention", "full_attention"] * 2
    if family == "gemma4":
        text |= {"num_kv_shared_layers": 2, "global_head_dim": 64}
        text |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 5, "image_size": 32, "patch_size": 8}
    return transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)


def make_model(folder, family="llama", *, seed=0, dtype=torch.float32, **changes):
    return save_model(folder, make_config(family, **FAMILIES[family] | changes), seed, dtype)

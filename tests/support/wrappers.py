"""Tiny models whose decoder lies inside a multimodal wrapper, beside a vision tower."""

import torch
import transformers

from tests.support.models import COMMON, make_tokenizer


def wrapped_config(family):
    """Its window is shorter than the tests' rows. Gemma 4's last layers borrow keys and values."""
    text = COMMON | {"head_dim": 32, "num_hidden_layers": 4, "sliding_window": 40}
    text["layer_types"] = ["sliding_attention", "full_attention"] * 2
    if family == "gemma4":
        text |= {"num_kv_shared_layers": 2, "global_head_dim": 64}
        text |= {
            "vocab_size_per_layer_input": COMMON["vocab_size"],
            "hidden_size_per_layer_input": 8,
        }
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 5, "image_size": 32, "patch_size": 8}
    return transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)


def make_wrapped_model(folder, family):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(wrapped_config(family)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder

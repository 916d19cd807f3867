"""A tiny random model of each family in the table of docs/reference/models.md."""

import torch
import transformers

from rollbook_core.models.vision.families import BY_MODEL_TYPE
from tests.support.models import COMMON, make_config, make_tokenizer
from tests.support.vision import make_vlm

TITLES = {
    "llama": "Llama",
    "phi3": "Phi-3 and Phi-4",
    "qwen3_5": "Qwen3.5",
    "qwen3_5_moe": "Qwen3.5 MoE",
    "gemma3": "Gemma 3",
    "gemma4": "Gemma 4",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "GLM-4 MoE",
    "mistral3": "Mistral 3",
    "smolvlm": "SmolVLM2",
    "minicpmv4_6": "MiniCPM-V 4.6",
}
IN_VLLM = [*TITLES]
_EXPERTS = {"head_dim": 32, "num_experts_per_tok": 2}
_TEXT = {
    "phi3": {},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4, "sliding_window": 6},
    "glm4_moe": _EXPERTS | {"n_routed_experts": 4, "moe_intermediate_size": 32},
}
_PIXTRAL = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
_PIXTRAL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}


def make_family(folder, family):
    if family in BY_MODEL_TYPE:
        return make_vlm(folder, family)
    if family == "mistral3":
        text = COMMON | {"model_type": "mistral", "head_dim": 32, "sliding_window": None}
        config = transformers.Mistral3Config(text_config=text, vision_config=dict(_PIXTRAL))
    elif family in _TEXT:
        config = transformers.AutoConfig.for_model(family, **COMMON | _TEXT[family])
    else:
        config = make_config(family)
    torch.manual_seed(0)
    _stock_class(config).from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_stock(folder):
    """Load a model whole by Transformers alone, and make sure that its files are just that."""
    kind = _stock_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def _stock_class(config):
    if "text_config" in config.sub_configs:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM

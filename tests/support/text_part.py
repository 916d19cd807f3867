"""A tiny Qwen3.5: a vision encoder beside a decoder with linear attention."""

import torch
import transformers

from tests.support.models import COMMON, make_tokenizer

_TEXT = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{part}_head_dim": 16 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    "rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def make_qwen3_5(folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3_5", text_config=COMMON | _TEXT, vision_config=_VISION | {"out_hidden_size": 64}
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder

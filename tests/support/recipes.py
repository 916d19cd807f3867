"""The recipes for GPUs, and the shapes of the models that they name."""

from pathlib import Path

import transformers

from rollbook.config import load_config
from rollbook.launch.hardware import fit_to_cluster
from rollbook.launch.launcher import Cluster
from rollbook.launch.plan import Plan
from tests.support.models import make_tokenizer
from tests.support.vision import make_vlm

CONFIGS = Path(__file__).parents[2] / "configs"
GPU_RECIPES = sorted(
    path.stem
    for path in CONFIGS.glob("*.yaml")
    if not load_config(path).model.name.startswith("HuggingFaceTB/")
)
_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size", "max_position_embeddings", "tie_word_embeddings"),
)
_SHAPES = {
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 1536, 8960, 28, 12, 2, 151936, 32768, True),
    "Qwen/Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, 151936, 40960, False),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, 40960, False),
    "Qwen/Qwen2.5-VL-3B-Instruct": ("qwen2_5_vl", 2048, 11008, 36, 16, 2, 151936, 128000, True),
    "Qwen/Qwen2.5-VL-7B-Instruct": ("qwen2_5_vl", 3584, 18944, 28, 28, 4, 152064, 128000, False),
}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def recipe_on_gpus(name, *overrides, gpus=24):
    """Return a recipe's config as the workers get it on vLLM."""
    config = load_config(CONFIGS / f"{name}.yaml", ["sampler.engine=vllm", *overrides])
    return fit_to_cluster(Plan(config, Path(), config.model), Cluster(1, gpus, {})).config


def save_config(name, folder):
    """Save a config of the named model's shape, with a toy tokenizer and no use for its weights."""
    family, *sizes = _SHAPES[name]
    shape = dict(zip(_KEYS, sizes, strict=True))
    if family == "qwen2_5_vl":
        make_vlm(folder)
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
        vision = {"hidden_size": 1280, "intermediate_size": 3420}
        shape = {
            "text_config": shape | {"rope_parameters": rope},
            "vision_config": vision | {"out_hidden_size": shape["hidden_size"]},
            "tie_word_embeddings": shape["tie_word_embeddings"],
        }
    else:
        make_tokenizer().save_pretrained(folder)
        shape |= {"head_dim": 128} | (_EXPERTS if family == "qwen3_moe" else {})
    config = transformers.AutoConfig.for_model(family, dtype="bfloat16", **shape)
    suffix = "ForConditionalGeneration" if "vision_config" in shape else "ForCausalLM"
    config.architectures = [type(config).__name__.removesuffix("Config") + suffix]
    config.save_pretrained(folder)
    return folder

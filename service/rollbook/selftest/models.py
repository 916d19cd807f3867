"""Tiny random models with a byte-level tokenizer, and random inputs for them."""

from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollbook.selftest.reference import load
from rollbook_core.types import Experts, Ids

SPECIAL = ["<|pad|>", "<|start|>", "<|end|>"]
EOS = 2
VOCABULARY = 320
EXPERTS, K, LAYERS = 8, 2, 2  # in a mixture, each token has K of the experts
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Bytes, and the merges `he`, `llo` and `hello`, so that one text has two spellings."""
    merges = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo")]
    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    words += [f"<{number}>" for number in range(len(words), VOCABULARY)]
    inner = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token=SPECIAL[0],
        bos_token=SPECIAL[1],
        eos_token=SPECIAL[2],
        chat_template=TEMPLATE,
    )


def save_model(
    folder: Path, config: transformers.PreTrainedConfig, seed: int, dtype: torch.dtype
) -> Path:
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_adapter(folder: Path, base: Path, *, seed: int, rank: int = 8) -> Path:
    """Save a LoRA adapter that changes the base model's outputs a great deal."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    adapted = peft.get_peft_model(load(base), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder


def make_prompt(length: int, seed: int = 0) -> Ids:
    return np.random.default_rng(seed).integers(3, VOCABULARY, length).astype(np.int32)


def random_experts(
    random: np.random.Generator, length: int, experts: int = EXPERTS, layers: int = LAYERS
) -> Experts:
    order = random.random((length, layers, experts)).argsort(-1)
    return np.sort(order[..., :K]).astype(np.uint8)

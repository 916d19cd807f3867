"""Tiny random models with a byte-level tokenizer, and plain references to compare against."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|pad|>", "<|start|>", "<|end|>"]
EOS = 2
VOCABULARY = 320
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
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


def make_tokenizer():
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
    torch.manual_seed(seed)
    config = make_config(family, **changes)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_adapter(folder, base, *, seed, rank=8):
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


def load(folder, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if adapter is not None:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


def reference_logprobs(model, tokens, start, sampling):
    """Return [len(tokens) - start, vocabulary] log-probs, by Transformers' own processors."""
    ids = torch.tensor(np.asarray(tokens), dtype=torch.long)[None]
    logits = model(input_ids=ids, use_cache=False).logits[0]
    warpers = [transformers.TemperatureLogitsWarper(float(sampling.temperature or 1))]
    if sampling.min_p:
        warpers.append(transformers.MinPLogitsWarper(sampling.min_p))
    if sampling.top_k:
        warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(sampling.top_p))
    repetition = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    rows = []
    for position in range(start, ids.shape[1]):
        # Unique, because the processor's backward would count a repeated id twice.
        row = repetition(ids[0, :position].unique()[None], logits[position - 1 : position])
        counts = ids[0, start:position].bincount(minlength=row.shape[-1])
        row = row - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        for warper in warpers:
            row = warper(ids[:, :position], row)
        rows.append(row.log_softmax(-1))
    return torch.cat(rows)


def reference_chosen(model, tokens, start, sampling):
    """Return the log-probs of `tokens[start:]`."""
    chosen = torch.tensor(np.asarray(tokens[start:]), dtype=torch.long)[:, None]
    return reference_logprobs(model, tokens, start, sampling).gather(-1, chosen)[:, 0]

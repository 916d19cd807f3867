"""Tiny mixtures of experts, and a plain reference that runs a row on experts that it is given."""

from dataclasses import replace

import numpy as np
import torch
import transformers

from rollbook.selftest import reference
from rollbook.selftest.models import EXPERTS, K, random_experts
from tests.support.models import COMMON, make_tokenizer

_SMALL = {"num_experts_per_tok": K, "moe_intermediate_size": 32, "head_dim": 32}
_GROUPED = _SMALL | {"n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2}
_GROUPED |= {"first_k_dense_replace": 1, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
_LATENT = _GROUPED | {"num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16, "head_dim": 8}
_LINEAR = {f"linear_{key}_head_dim": 8 for key in ("key", "value")}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_LINEAR |= {"layer_types": ["linear_attention", "full_attention"]}
CONFIGS = {
    "qwen3_moe": _SMALL | {"num_experts": EXPERTS, "norm_topk_prob": False},
    "qwen3_5_moe_text": _SMALL
    | _LINEAR
    | {"num_experts": EXPERTS, "shared_expert_intermediate_size": 32},
    "mixtral": _SMALL | {"num_local_experts": EXPERTS},
    "gpt_oss": _SMALL | {"num_local_experts": EXPERTS},
    "glm4_moe": _GROUPED,
    "deepseek_v3": _LATENT,
    "deepseek_v2": _LATENT | {"topk_method": "group_limited_greedy"},
    "phimoe": _SMALL | {"num_local_experts": EXPERTS},  # whose router has no top-k
}


def _normalised(weights):
    return weights / weights.sum(-1, keepdim=True)


# Each family's gate weights, from its router's logits and the experts that are used.
GATES = {
    "qwen3_moe": reference.softmax_gate,
    "qwen3_5_moe_text": lambda logits, used: _normalised(logits.softmax(-1).gather(-1, used)),
    "mixtral": lambda logits, used: _normalised(logits.softmax(-1).gather(-1, used)),
    "gpt_oss": lambda logits, used: logits.gather(-1, used).softmax(-1),
    "glm4_moe": lambda logits, used: 2.5 * _normalised(logits.sigmoid().gather(-1, used)),
    "deepseek_v3": lambda logits, used: 2.5 * _normalised(logits.sigmoid().gather(-1, used)),
    "deepseek_v2": lambda logits, used: 2.5 * logits.softmax(-1).gather(-1, used),
}


def make_mixture(folder, family="qwen3_moe", *, seed=0, dtype=torch.float32, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **COMMON | CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, value in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "router.bias", "gate.weight")):
            value.normal_(std=0.1)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def run_row(model, tokens, experts=None):
    return reference.run_row(model, tokens, experts, GATES.get(model.config.model_type))


@torch.no_grad()
def own_experts(model, tokens):
    """Return what an engine that holds `model` must record for a row."""
    _, own = run_row(model, tokens)
    none = np.zeros_like(next(iter(own.values())))
    return np.stack([own.get(n, none) for n in range(model.config.num_hidden_layers)], 1)


def assert_experts_match(row, models):
    """Each token has the experts of `models[the version that first ran it]`."""
    assert (row.experts.dtype, len(row.experts)) == (np.uint8, len(row.tokens) - 1)
    start = 0
    for span in row.spans:
        expected = own_experts(models[span.version], row.tokens[: span.stop])
        np.testing.assert_array_equal(row.experts[start : span.stop - 1], expected[start:])
        start = span.stop - 1


def with_planted_experts(groups, experts=EXPERTS):
    """Give rows experts that no router chose.

    A group's first two rows agree on the prompt. The third parts from them in the middle of it, and
    the fourth has no record.
    """
    random, planted = np.random.default_rng(0), []
    for group in groups:
        records, common = (
            [],
            random_experts(random, group.records[0].trajectory.prompt_tokens, experts),
        )
        for place, record in enumerate(group.records):
            [row] = record.trajectory.rows
            chosen = random_experts(random, len(row.tokens) - 1, experts)
            shared = len(common) if place < 2 else len(common) // 2
            chosen[:shared] = common[:shared]
            rows = (replace(row, experts=None if place == 3 else chosen),)
            records.append(replace(record, trajectory=replace(record.trajectory, rows=rows)))
        planted.append(replace(group, records=records))
    return planted

"""The checks decide alike in every precision, and the user hears of what they turn off."""

import numpy as np
import pytest
import torch
import transformers

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.fast_paths import (
    CHUNKED_LOGITS,
    EAGER_BLOCKS,
    LONG_SHARING,
    PREFIX_SHARING,
    SLIDING_ATTENTION,
    TREE_ATTENTION,
    announce,
)
from rollbook_core.models.kernels import attention, eager
from rollbook_core.models.prefix_tree import PrefixTree
from tests.support.models import COMMON, FAMILIES

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
TREES = {TREE_ATTENTION, PREFIX_SHARING}
OFF = {"gemma2": {TREE_ATTENTION, LONG_SHARING}, "mistral": {LONG_SHARING}}
OFF |= {"bloom": TREES | {EAGER_BLOCKS}, "mamba": TREES, "lfm2": TREES}


def built(family="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    sizes = COMMON | FAMILIES.get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval().to(dtype)


def paths_off(model):
    return {path for path, why_off in CausalLM(model).fast_paths.items() if why_off}


@DTYPES
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_its_paths(family, dtype):
    assert paths_off(built(family, dtype)) == OFF.get(family, set())


def test_a_model_that_magnifies_rounding_keeps_its_paths():
    sizes = {"num_hidden_layers": 12, "initializer_range": 0.5, "hidden_size": 128}
    rounded, tokens = built(dtype=torch.bfloat16, **sizes), torch.arange(5, 12)[None]
    exact = built(dtype=torch.bfloat16, **sizes).float()(tokens).logits
    assert (rounded(tokens).logits - exact).norm() > 0.05 * exact.norm()
    assert not paths_off(rounded)


@DTYPES
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_leak_of_one_per_cent_between_branches_is_caught(dtype, implementation):
    def leak(_module, _inputs, output):
        return output + 0.01 * output.roll(1, dims=1)

    model = built(dtype=dtype)
    model.set_attn_implementation(implementation)
    assert PREFIX_SHARING not in paths_off(model)
    model.model.layers[0].mlp.register_forward_hook(leak)
    assert paths_off(model) >= TREES


def test_reserved_tokens_that_are_all_alike_do_not_mislead_the_checks():
    model = built(dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data[:40] = 0
    assert not paths_off(model)


def test_a_model_that_drops_the_mask_is_caught():
    model, dropped = (
        built(dtype=torch.bfloat16),
        {"attention_mask": None, "rollbook_attention": None},
    )
    model.set_attn_implementation("eager")
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, given, named: (given, named | dropped), with_kwargs=True
        )
    assert paths_off(model) >= TREES


@DTYPES
def test_a_gentle_cap_on_logits_that_the_config_does_not_name_is_caught(dtype):
    def cap(_module, _inputs, output):
        output.logits = (output.logits / 30).tanh() * 30

    model = built(dtype=dtype)
    model.register_forward_hook(cap)
    assert paths_off(model) == {CHUNKED_LOGITS}
    assert not paths_off(built("granite", dtype, logits_scaling=6.0))


def test_a_path_that_is_off_is_announced_once_with_its_reason(caplog):
    announce.cache_clear()
    for family in ("llama", "lfm2", "lfm2"):
        CausalLM(built(family))
    assert len(caplog.records) == 2
    assert "lfm2 without prefix sharing: it has layers with a recurrent state" in caplog.text


@pytest.mark.parametrize(
    ("family", "deep"),
    [("mistral", False), ("gemma3_text", True), ("gemma2", False), ("gpt_oss", False)],
)
def test_a_row_longer_than_the_window_gives_the_models_own_gradient(family, deep, monkeypatch):
    monkeypatch.setattr(eager, "BLOCK", 32)
    if deep:
        monkeypatch.setattr(attention, "DEEP", 16)
        monkeypatch.setattr(attention, "DEEP_BLOCK", 16)
    mixed = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 32}
    mixed |= {"num_local_experts": 4} if family == "gpt_oss" else {}
    model = built(family, sliding_window=6, **{} if family == "mistral" else mixed)
    tokens = np.random.default_rng(0).integers(3, 300, 150)
    expected = model(torch.tensor(tokens[None])).logits[0]
    lm = CausalLM(model)
    ours = lm.head(lm.tree_states(PrefixTree.of([tokens])))
    assert lm.is_on(SLIDING_ATTENTION)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    weights = list(model.parameters())
    gradients = (torch.autograd.grad(each.square().mean(), weights) for each in (ours, expected))
    torch.testing.assert_close(*gradients)


def test_cudnn_attention_is_off_and_nothing_else():
    cuda = torch.backends.cuda
    assert not cuda.cudnn_sdp_enabled()
    assert cuda.flash_sdp_enabled()
    assert cuda.mem_efficient_sdp_enabled()

"""The checks decide alike in every precision, and the user hears of what they turn off."""

from copy import deepcopy

import pytest
import torch
import transformers

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.fast_paths import (
    CHUNKED_LOGITS,
    EAGER_BLOCKS,
    PREFIX_SHARING,
    RECURRENT_TREES,
    SLIDING_ATTENTION,
    TREE_ATTENTION,
    announce,
)
from tests.support.models import COMMON, FAMILIES, MIXERS

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
TREES = {TREE_ATTENTION, PREFIX_SHARING}
OFF = {"gemma2": {TREE_ATTENTION}, "gpt_oss": {TREE_ATTENTION}, "bloom": TREES | {EAGER_BLOCKS}}
OFF["mamba"] = {RECURRENT_TREES, PREFIX_SHARING}  # its scan in Transformers takes no state


def built(family="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    sizes = deepcopy(COMMON | (MIXERS | FAMILIES).get(family, {}) | changes)
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval().to(dtype)


def paths_off(model):
    return {path for path, why_off in CausalLM(model).fast_paths.items() if why_off}


@DTYPES
@pytest.mark.parametrize("family", FAMILIES | MIXERS)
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
    for family in ("llama", "mamba", "mamba"):
        CausalLM(built(family))
    assert len(caplog.records) == 2
    assert "mamba without prefix sharing: its layers carry a state" in caplog.text


def test_a_window_that_no_layer_names_keeps_long_rows_apart():
    model = built("mistral")
    assert CausalLM(model).tree_budget(100) == 100
    model.config.layer_types = ["sliding_attention", "full_attention"]
    lm = CausalLM(model)
    assert lm.fast_paths[SLIDING_ATTENTION] == "its layers do not name their window"
    assert lm.tree_budget(100) == 6


def test_cudnn_attention_is_off_and_nothing_else():
    cuda = torch.backends.cuda
    assert not cuda.cudnn_sdp_enabled()
    assert cuda.flash_sdp_enabled()
    assert cuda.mem_efficient_sdp_enabled()

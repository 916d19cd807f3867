"""Recurrent state, windows, sinks, capped scores, borrowed keys and LongRoPE, on the fast path.

The reference is Transformers' plain pass over one sequence.
"""

import weakref

import numpy as np
import pytest
import torch

from rollbook_core.errors import ConfigError
from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.fast_paths import CUDA_GRAPHS, SHARED_DECODING
from rollbook_core.models.kernels import attention, eager, recurrent
from rollbook_core.models.prefix_tree import PrefixTree
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling, Weights
from rollbook_learner.engines.activations import recompute_layers
from rollbook_sampler.engines.transformers import shared_decoder
from rollbook_sampler.engines.transformers.batch import Batch
from rollbook_sampler.engines.transformers.kv_pool import KvLayout
from rollbook_sampler.engines.transformers.policy import Policy
from rollbook_sampler.engines.transformers.requests import Request
from rollbook_sampler.engines.vllm.launch import check_delta_nets, check_long_rope
from tests.sampler.engines.test_graphs import record_on_tape
from tests.sampler.engines.test_transformers import count_embedded_tokens, next_turn, policy_of, run
from tests.support.engines import make_prompt
from tests.support.learning import assert_same
from tests.support.models import MIXERS, load, make_config, make_model
from tests.support.vision import Studio

SWITCH = MIXERS["phi3"]["original_max_position_embeddings"]


def plain_logprobs(model, tokens):
    """Each token's distribution follows from those before it, so LongRoPE's first are short."""
    ids = torch.tensor(np.asarray(tokens), dtype=torch.long)[None]
    logits = model(input_ids=ids, use_cache=False).logits[0]
    if model.config.model_type == "phi3" and len(tokens) > SWITCH:
        return torch.cat([plain_logprobs(model, tokens[:SWITCH]), logits[SWITCH:].log_softmax(-1)])
    return logits.log_softmax(-1)


def assert_exact(requests, models):
    for row in (each.row for request in requests for each in request.generations()):
        for span in row.spans:
            places = np.arange(span.start, span.stop)
            expected = plain_logprobs(models[span.version], row.tokens[:-1])
            np.testing.assert_allclose(
                span.logprobs, expected[places - 1, row.tokens[places]], atol=1e-4
            )


def forest():
    """Forks after long and short stretches, a sequence inside another, and single tokens."""
    stem, twig = make_prompt(40), make_prompt(35, 1)
    tails = [twig, twig[:3], np.append(twig[:2], 7), np.append(twig[:33], make_prompt(30, 2)), [9]]
    sequences = [np.append(stem, tail) for tail in tails]
    return [*sequences, np.append(stem[:5], twig), make_prompt(1, 3), make_prompt(55, 4)]


@pytest.mark.parametrize("family", MIXERS)
def test_a_tree_gives_each_sequences_own_logprobs_and_gradient(family, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "OWN_CODE_BLOCK", 32)
    monkeypatch.setitem(recurrent._LONGEST_CALL, "cpu", 24)
    if family == "gemma3_text":
        monkeypatch.setattr(attention, "DEEP", 16)
        monkeypatch.setattr(attention, "DEEP_BLOCK", 16)
    model, sequences = load(make_model(tmp_path, family)), forest()
    expected = torch.cat([plain_logprobs(model, each) for each in sequences])

    lm, tree = CausalLM(load(tmp_path)), PrefixTree.of(sequences)
    recompute_layers(lm.model)
    ours = lm.head(lm.tree_states(tree)).log_softmax(-1)[np.concatenate(tree.paths)]

    assert lm.tree_budget(1000) == 1000
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    slopes = torch.randn_like(ours)
    gradients = [
        torch.cat([each.flatten() for each in torch.autograd.grad(y, [*m.parameters()], slopes)])
        for y, m in ((ours, lm.model), (expected, model))
    ]
    assert_same(*gradients)


@pytest.mark.parametrize("family", MIXERS)
@torch.no_grad()
def test_requests_share_a_batch_and_a_cache_across_an_update(family, tmp_path, monkeypatch):
    monkeypatch.setitem(shared_decoder.PREFILL_TOKENS, "cpu", 16)  # so a tree has several chunks
    folders = [make_model(tmp_path / str(seed), family, seed=seed) for seed in (0, 1)]
    policy, prompt = policy_of(folders[0]), make_prompt(40)
    counts, batch = count_embedded_tokens(policy), Batch(policy, 1 << 24)
    first = Request(prompt, [1, 2, 3], Sampling(22, stop_token_ids=tuple(range(100, 110))))
    second = Request(make_prompt(1, 1), [4, 5], Sampling(3, temperature=1))
    run(batch, [first, second], steps=2)
    assert counts == [40, 1, 5]  # each prompt once, and then one step for all rows
    late = [Request(each, [6], Sampling(4)) for each in (prompt, *forest())]
    run(batch, late)

    counts.clear()
    run(batch, turns := [next_turn(first, rollout, 7) for rollout in range(3)], steps=1)
    assert (
        counts == [3 * 6] or family == "phi3"
    )  # where a sequence that has become long is run anew
    run(batch, steps=3)
    batch.update(1, Weights("full", folders[1]))
    run(batch)

    assert_exact([first, second, *late, *turns], dict(enumerate(map(load, folders))))


@torch.no_grad()
def test_a_recurrent_model_resumes_after_a_known_prompt_or_system_prompt(tmp_path):
    policy, system = policy_of(make_model(tmp_path, "qwen3_5_moe_text")), make_prompt(50)
    counts, batch, requests = count_embedded_tokens(policy), Batch(policy, 1 << 24), []
    for seed in (1, 1, 2, 3):
        requests.append(Request(np.append(system, make_prompt(5, seed)), [0], Sampling(1)))
        run(batch, requests[-1:])
    assert counts == [55, 1, 55, 5]
    assert_exact(requests, {0: load(tmp_path)})
    experts = [each.generations()[0].row.experts for each in requests]
    assert all(
        each.shape == (55, 2, 2) and (each[:50] == experts[0][:50]).all() for each in experts
    )


@pytest.mark.parametrize("family", ["phi3", "gemma2", "bamba"])
@pytest.mark.usefixtures("no_compiler")  # a tape would miss the compiled kernels
@torch.no_grad()
def test_steps_can_be_replayed(family, tmp_path):
    policy = policy_of(make_model(tmp_path, family))
    requests = [Request(make_prompt(n, n), [1, 2], Sampling(14)) for n in (SWITCH - 7, 3)]
    run(Batch(policy, 0, lambda: record_on_tape), requests)
    assert policy.lm.is_on(CUDA_GRAPHS)
    assert_exact(requests, {0: load(tmp_path)})


@torch.no_grad()
def test_long_rope_is_sampled_as_transformers_generates(tmp_path):
    prompt = make_prompt(SWITCH - 4)
    run(
        Batch(policy_of(make_model(tmp_path, "phi3"))),
        [request := Request(prompt, [1], Sampling(9, 0))],
    )
    ids = torch.tensor(prompt[None], dtype=torch.long)
    theirs = load(tmp_path).generate(ids, max_new_tokens=9, do_sample=False, eos_token_id=None)
    assert request.generations()[0].row.tokens.tolist() == theirs[0].tolist()


def test_vllm_is_refused_a_context_at_which_it_would_scale_short_sequences_too():
    config = make_config("phi3")
    check_long_rope(config, SWITCH)
    with pytest.raises(ConfigError, match="max_model_len: above 48"):
        check_long_rope(config, SWITCH + 1)
    config.rope_parameters["short_factor"] = config.rope_parameters["long_factor"]
    check_long_rope(config, SWITCH + 1)


def test_vllm_is_refused_a_delta_net_in_float32():
    check_delta_nets(make_config("llama"), torch.float32)
    check_delta_nets(make_config("qwen3_5_text"), torch.bfloat16)
    with pytest.raises(ConfigError, match=r"model\.torch_dtype"):
        check_delta_nets(make_config("qwen3_5_text"), torch.float32)


@pytest.mark.usefixtures("no_compiler")
@torch.no_grad()
def test_dynamic_scaling_is_replayed_and_equals_the_models_own(tmp_path):
    scaling = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    policy = policy_of(make_model(tmp_path, rope_parameters=scaling, max_position_embeddings=30))
    request = Request(make_prompt(20), [1], Sampling(10))
    run(Batch(policy, 0, lambda: record_on_tape), [request])
    assert policy.lm.is_on(CUDA_GRAPHS)
    assert_exact([request], {0: load(tmp_path)})


@torch.no_grad()
def test_a_prefill_in_chunks_keeps_a_two_way_picture_whole(tiny_vlm, monkeypatch):
    monkeypatch.setitem(shared_decoder.PREFILL_TOKENS, "cpu", 16)
    studio = Studio(tiny_vlm("gemma3"))
    policy = Policy(studio.folder, ModelSettings(name=str(studio.folder)), studio.read)
    picture, whole = studio.image(60, 60), np.arange(50, 110)
    run_of_ids = studio.prompt(picture)[studio.prompt(picture) < 0]
    # The first prompt is a chunk, and the next chunk would end inside the last one's picture.
    openings = [[3, *whole], [4, *whole[:40]], [5, *whole[:17], *run_of_ids, 9]]
    requests = [Request(np.array(each), [1], Sampling(2), [picture]) for each in openings]
    run(Batch(policy, 1 << 24), requests)
    row = requests[-1].generations()[0].row
    assert len(run_of_ids) > 2
    expected = policy.score(row.tokens, [picture])[-2:]
    np.testing.assert_allclose(row.spans[0].logprobs, expected, atol=1e-5)


def test_a_dropped_model_frees_its_recurrent_layers_at_once(tmp_path):
    lm = CausalLM(load(make_model(tmp_path, "qwen3_5_text")))
    weight = weakref.ref(lm.model.model.layers[0].linear_attn.out_proj.weight)
    del lm
    assert weight() is None


def test_borrowed_keys_are_held_once(tmp_path):
    layout = KvLayout.of(policy_of(make_model(tmp_path, "gemma4_text")).lm)
    assert layout.groups == [(2, 1, 32), (2, 1, 64)]
    assert layout.layers[2:] == layout.layers[:2]


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_attention_that_a_step_cannot_repeat_is_caught_in_bfloat16(family, tmp_path, monkeypatch):
    settings = ModelSettings(name=str(make_model(tmp_path, family)), torch_dtype="bfloat16")
    assert Policy(tmp_path, settings).shares_prompts
    read = eager.layer_options
    unnamed = {"softcap": None, "s_aux": None}
    monkeypatch.setattr(eager, "layer_options", lambda query, given: read(query, given | unnamed))
    assert "does more than" in Policy(tmp_path, settings).lm.fast_paths[SHARED_DECODING]

"""The experts that the Transformers engine records, against the model run on each row alone."""

import numpy as np
import pytest
import torch

from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling, Weights
from rollbook_sampler.engines.transformers.batch import Batch
from rollbook_sampler.engines.transformers.policy import Policy
from rollbook_sampler.engines.transformers.requests import Request
from tests.sampler.engines.test_graphs import play, policy_of, recorder  # noqa: F401
from tests.support.engines import make_prompt
from tests.support.mixtures import assert_experts_match, make_mixture
from tests.support.models import load, make_adapter, make_model


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_recorded(requests, models):
    for request in requests:
        for generation in request.generations():
            assert_experts_match(generation.row, models)


# The second has a dense layer, and the third a recurrent one, so it cannot share prompts.
@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe", "qwen3_5_moe_text"])
def test_rows_that_fork_join_and_outlast_an_update_have_their_experts(family, tmp_path):
    base, newer = (make_mixture(tmp_path / str(seed), family, seed=seed) for seed in (0, 1))
    batch = Batch(policy_of(base))
    requests = [
        Request(make_prompt(9), [1, 2, 3], Sampling(7, temperature=0.3, top_k=2)),
        Request(make_prompt(5, 1), [4, 5], Sampling(3)),
    ]
    batch.step(requests[:1])
    batch.step(requests[1:])
    batch.step([])
    batch.update(1, Weights("full", newer))
    play(batch, [])
    assert all(len(each.row.spans) == 2 for r in requests for each in r.generations())
    assert_recorded(requests, {0: load(base), 1: load(newer)})


@pytest.mark.usefixtures("no_compiler")
def test_cached_prefixes_and_replayed_graphs_have_their_experts(recorder, tmp_path, caplog):  # noqa: F811
    base = make_mixture(tmp_path / "base")
    adapter = make_adapter(tmp_path / "adapter", base, seed=1)
    policy, runs = policy_of(base), []
    batch = Batch(policy, 1 << 20, recorder)
    batch.update(1, Weights("lora", adapter))
    embeddings = policy.lm.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: runs.append(inputs[0].numel()))
    requests = [Request(make_prompt(20), [1, 2, 3], Sampling(16))]
    steps = play(batch, requests)
    assert len(runs) < steps / 2
    assert "without CUDA graphs" not in caplog.text

    earlier = requests[0].generations()[1].row.tokens
    for prompt in (earlier, earlier[:11], earlier[:25]):  # which split the cache's nodes
        runs.clear()
        requests.append(Request(np.append(prompt, make_prompt(2, 1)), [4], Sampling(2)))
        play(batch, requests[-1:])
        assert runs[0] <= 3
    assert_recorded(requests, {1: load(base, adapter)})


def test_nothing_is_recorded_for_a_dense_model_or_with_replay_off(tmp_path):
    mixture = make_mixture(tmp_path / "mixture")
    off = Policy(mixture, ModelSettings(name=str(mixture), routing_replay=False))
    for policy in (off, policy_of(make_model(tmp_path / "dense"))):
        play(Batch(policy), [request := Request(make_prompt(4), [1], Sampling(2))])
        assert request.generations()[0].row.experts is None

"""Decoding by replay. A CPU has no CUDA graphs, so a tape of operators stands in for them there.

Like a graph, the tape runs no Python again: it repeats each operator on the same memory.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollbook_core.models.fast_paths import announce
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling, Weights
from rollbook_sampler.engines.transformers.batch import Batch
from rollbook_sampler.engines.transformers.graphs import CudaRecorder
from rollbook_sampler.engines.transformers.policy import Policy
from rollbook_sampler.engines.transformers.requests import Request
from tests.support.engines import assert_matches, make_prompt
from tests.support.models import load, make_adapter, make_model

pytestmark = pytest.mark.usefixtures("no_compiler")  # a tape would miss the compiled kernels
STOPS = tuple(range(100, 115))


class Tape(TorchDispatchMode):
    def __init__(self, refuses_reads):
        super().__init__()
        self.calls, self._refuses_reads = [], refuses_reads

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        if self._refuses_reads and operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        result = operator(*arguments, **options or {})
        if not operator.is_view:
            self.calls.append((operator, arguments, options or {}, result))
        return result

    def play(self):
        for operator, arguments, options, old in self.calls:
            new = operator(*arguments, **options)
            for before, after in zip(tree_leaves(old), tree_leaves(new), strict=True):
                if isinstance(before, torch.Tensor) and before.data_ptr() != after.data_ptr():
                    before.copy_(after)


def record_on_tape(step, refuses_reads=True):
    with Tape(refuses_reads) as tape:
        result = step()

    def replay():
        tape.play()
        return result

    return replay


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def recorder():
    return CudaRecorder if torch.cuda.is_available() else lambda: record_on_tape


def policy_of(folder):
    return Policy(folder, ModelSettings(name=str(folder), torch_dtype="float32"))


def play(batch, requests, update=None):
    """Requests join a few steps apart. Return the number of steps."""
    waiting, steps = list(requests), 0
    while waiting or batch.requests:
        batch.step([waiting.pop(0)] if waiting and steps % 9 == 0 else [])
        if (steps := steps + 1) == 40 and update:
            batch.update(1, update)
    return steps


def assert_all_match(requests, models):
    for request in requests:
        for generation in request.generations():
            assert_matches(generation, request.prompt, request.sampling, models)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "qwen3_5_text", "gemma4_text"])
def test_replays_match_the_reference_as_rows_and_weights_change(family, recorder, tmp_path, caplog):
    base = make_model(tmp_path / "base", family)
    adapter = make_adapter(tmp_path / "adapter", base, seed=1)
    policy, runs = policy_of(base), []
    policy.lm.model.get_input_embeddings().register_forward_hook(lambda *_: runs.append(1))
    requests = [
        Request(make_prompt(20), [1, 2, 3], Sampling(75)),  # outgrows the replies' pool
        Request(make_prompt(70, 1), range(7), Sampling(30, stop_token_ids=STOPS)),
        Request(make_prompt(3, 2), [6, 7, 8], Sampling(12, temperature=0.3, top_k=2)),
    ]
    steps = play(Batch(policy, 0, recorder), requests, Weights("lora", adapter))
    assert_all_match(requests, {0: load(base), 1: load(base, adapter)})
    assert "without CUDA graphs" not in caplog.text
    assert len(runs) < 0.75 * steps


def test_recordings_follow_a_new_adapter_without_being_made_again(recorder, tmp_path):
    base = make_model(tmp_path / "base")
    policy, runs, counts = policy_of(base), [], []
    policy.lm.model.get_input_embeddings().register_forward_hook(lambda *_: runs.append(1))
    batch = Batch(policy, 1 << 20, recorder)
    for version in (1, 2):
        adapter = make_adapter(tmp_path / str(version), base, seed=version)
        batch.update(version, Weights("lora", adapter))
        play(batch, [request := Request(make_prompt(9), [1], Sampling(12))])
        assert_all_match([request], {version: load(base, adapter)})
        counts.append(len(runs))
    assert counts[1] - counts[0] == 1  # the prompt alone


@pytest.mark.parametrize(
    ("refuses_reads", "reason"), [(True, "synchronizing"), (False, "another result")]
)
def test_a_model_that_reads_its_inputs_is_run_plainly(refuses_reads, reason, tmp_path, caplog):
    def scale_by_token(_module, inputs, output):
        return output * (1 + inputs[0].flatten()[0].item() / 50) if output.shape[1] == 1 else output

    announce.cache_clear()
    sampled = []
    for recorder in (None, lambda: lambda step: record_on_tape(step, refuses_reads)):
        policy = policy_of(make_model(tmp_path))
        policy.lm.model.get_input_embeddings().register_forward_hook(scale_by_token)
        batch = Batch(policy, 0, recorder)
        for version in (1, 2):
            batch.update(version, None)
            play(batch, [request := Request(make_prompt(9), [1], Sampling(12))])
        sampled.append([(d.token, round(d.logprob, 3)) for d in request.rollouts[0].draws])
    assert sampled[0] == sampled[1]
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize("error", [0, 0.01])
def test_in_bfloat16_a_replay_must_be_as_exact_as_in_float32(error, tmp_path):
    def record(step):
        replay = record_on_tape(step)
        return lambda: replay() * (1 + error)

    policy = Policy(make_model(tmp_path), ModelSettings(name="m", torch_dtype="bfloat16"))
    play(Batch(policy, 0, lambda: record), [Request(make_prompt(9), [1], Sampling(8))])
    assert (policy.lm.fast_paths["CUDA graphs"] is None) == (error == 0)

"""What is special to the Transformers engine: any architecture, and no work done twice."""

import asyncio

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling, Weights
from rollbook_sampler.engines.transformers.batch import Batch
from rollbook_sampler.engines.transformers.engine import TransformersEngine
from rollbook_sampler.engines.transformers.kv_pool import KvLayout, KvPool
from rollbook_sampler.engines.transformers.policy import Policy
from rollbook_sampler.engines.transformers.prefix_cache import PrefixCache
from rollbook_sampler.engines.transformers.requests import Request, _invert_cdf
from tests.support.engines import assert_matches, make_prompt, more_tokens, versions_of
from tests.support.models import FAMILIES, load, make_adapter, make_model

PROMPT = make_prompt(20)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return [make_adapter(tmp_path_factory.mktemp("adapter"), base, seed=seed) for seed in (1, 2)]


def policy_of(folder):
    return Policy(folder, ModelSettings(name=str(folder)))


def run(batch, arrivals=(), steps=1000):
    batch.step(list(arrivals))
    for _ in range(steps - 1):
        if batch.requests:
            batch.step([])


def count_embedded_tokens(policy):
    """Return a list that gains the number of input tokens at each run of the model."""
    counts = []
    embedding = policy.lm.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("either_kernels")
def test_every_family_matches_its_reference_as_requests_join_and_weights_change(family, tmp_path):
    folders = [make_model(tmp_path / str(seed), family, seed=seed) for seed in (0, 1)]
    stops = tuple(range(100, 130))
    requests = [
        Request(PROMPT, [1, 2, 3, 1], Sampling(14, stop_token_ids=stops)),
        Request(make_prompt(2, 1), [4, 5], Sampling(4)),  # within Mistral's window of 6
        Request(make_prompt(3, 2), [6, 7, 8], Sampling(12, temperature=0.3, top_k=2)),  # forks late
        Request(make_prompt(1, 3), [9, 10], Sampling(9, frequency_penalty=0.5)),
    ]
    policy = policy_of(folders[0])
    assert policy.shares_prompts == (family not in ("bloom", "mamba"))
    batch = Batch(policy)
    run(batch, requests[:1], steps=3)
    run(batch, requests[1:3], steps=3)
    batch.update(1, Weights("full", folders[1]))
    run(batch, requests[3:])

    models = dict(enumerate(map(load, folders)))
    for request in requests:
        for generation in request.generations():
            assert_matches(generation, request.prompt, request.sampling, models)
    assert [versions_of(generation) for generation in requests[2].generations()] == [[0, 1]] * 3


def test_a_budget_of_16_holds_across_updates_after_tokens_5_and_11(base, adapters):
    request = Request(PROMPT, [1, 2, 3], Sampling(16, presence_penalty=0.5))
    batch = Batch(policy_of(base))
    run(batch, [request], steps=5)
    batch.update(1, Weights("lora", adapters[0]))
    run(batch, steps=6)
    batch.update(2, Weights("lora", adapters[1]))
    run(batch)

    models = {0: load(base), 1: load(base, adapters[0]), 2: load(base, adapters[1])}
    for generation in request.generations():
        spans = [(span.version, len(span.logprobs)) for span in generation.row.spans]
        assert (spans, generation.ending) == ([(0, 5), (1, 6), (2, 5)], "length")
        assert_matches(generation, PROMPT, request.sampling, models)
    assert batch.sampled_tokens == 3 * 16


def test_a_groups_prompt_is_run_once_and_finished_rows_are_dropped(base):
    policy = policy_of(base)
    counts = count_embedded_tokens(policy)
    request = Request(PROMPT, range(8), Sampling(12, stop_token_ids=tuple(range(100, 150))))
    run(Batch(policy), [request])

    replies = [tuple(rollout.reply) for rollout in request.rollouts]
    assert len(set(map(len, replies))) > 2
    # One input for each different reply that is still running.
    running = [len({r[:n] for r in replies if len(r) > n}) for n in range(1, 12)]
    assert counts == [len(PROMPT), *filter(None, running)]


def test_a_cancelled_request_leaves_the_batch(base):
    policy = policy_of(base)
    counts = count_embedded_tokens(policy)
    doomed, spared = Request(PROMPT, range(4), Sampling(50)), Request(PROMPT, [9], Sampling(6))
    batch = Batch(policy)
    run(batch, [doomed, spared], steps=2)
    doomed.cancelled = True
    run(batch)
    assert counts[2:] == [1] * 4


def test_the_frozen_base_is_bit_identical_after_100_adapters(base, adapters):
    policy = policy_of(base)
    scores = policy.score(PROMPT)
    before = {name: tensor.clone() for name, tensor in policy.lm.model.state_dict().items()}
    model = policy.lm.model
    for version in range(1, 101):
        policy.load(version, Weights("lora", adapters[version % 2]))
        assert abs(policy.score(PROMPT) - scores).max() > 0.1
    policy.load(101, None)

    assert policy.lm.model is model
    after = model.state_dict()
    assert after.keys() == before.keys()
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
    assert (policy.score(PROMPT) == scores).all()


def test_a_failed_step_reaches_its_callers_and_the_engine_goes_on(base, tmp_path):
    broken = load(base)
    broken.model.norm.weight.fill_(torch.nan)
    broken.save_pretrained(tmp_path)

    async def scenario():
        engine = TransformersEngine(base, ModelSettings(name=str(base)))
        running = asyncio.create_task(engine.generate(PROMPT, [1], Sampling(500)))
        await more_tokens(engine, 3)
        await engine.update(1, Weights("full", tmp_path))
        with pytest.raises(FloatingPointError):
            await running
        assert engine.sampled_tokens >= 3
        await engine.update(2, None)
        [generation] = await engine.generate(PROMPT, [1], Sampling(4))
        await engine.close()
        return generation

    assert_matches(asyncio.run(scenario()), PROMPT, Sampling(4), {2: load(base)})


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.data())
def test_the_pool_holds_what_a_list_of_sequences_would(data):
    layout = KvLayout([(2, 1, 3), (1, 2, 2)], [])
    pool, expected = KvPool(layout, torch.float32, torch.device("cpu")), []
    generator = torch.Generator().manual_seed(0)

    def entries(length):
        return torch.rand(length, layout.features, generator=generator)

    for action in data.draw(st.lists(st.sampled_from(["append", "extend", "keep"]), max_size=25)):
        if action == "append" or not expected:
            expected.append(entries(data.draw(st.integers(0, 20))))
            assert pool.append(expected[-1]) == len(expected) - 1
        elif action == "extend":
            pool.extend()
            for slot, old in enumerate(expected):
                expected[slot] = torch.cat([old, entries(1)])
                for group, part in zip(
                    pool.view()[0], layout.by_group(expected[slot]), strict=True
                ):
                    group[:, slot, :, len(old)] = part[:, :, -1]
        else:
            sources = data.draw(st.lists(st.integers(0, len(expected) - 1), max_size=20))
            slots = pool.keep(sources)
            assert sorted(slots) == list(range(len(sources)))
            expected = [expected[source] for _, source in sorted(zip(slots, sources, strict=True))]
        assert pool.lengths == list(map(len, expected))
        for slot, each in enumerate(expected):
            assert torch.equal(pool.entries(slot), each)


def next_turn(request, rollout, seed):
    earlier = request.rollouts[rollout].generation().row.tokens
    return Request(np.concatenate([earlier, make_prompt(5, seed)]), [seed], request.sampling)


def test_a_later_turn_runs_only_its_new_tokens_until_the_weights_change(base, adapters):
    policy = policy_of(base)
    counts, batch = count_embedded_tokens(policy), Batch(policy, 1 << 20)
    group = [Request(PROMPT, [seed], Sampling(4)) for seed in range(3)]
    run(batch, group)
    assert counts[0] == len(PROMPT)

    counts.clear()
    run(batch, second := [next_turn(request, 0, seed) for seed, request in enumerate(group)])
    assert counts[0] == 3 * (1 + 5)  # each reply's last token, which was never fed in

    counts.clear()
    batch.update(1, Weights("lora", adapters[0]))
    run(batch, [third := next_turn(second[0], 0, 9)])
    assert counts[0] == len(third.prompt)
    models = {0: load(base), 1: load(base, adapters[0])}
    for request in (*group, *second, third):
        assert_matches(request.generations()[0], request.prompt, request.sampling, models)


@pytest.mark.parametrize(
    ("family", "cache_bytes"),
    [
        ("llama", 20_000),
        ("qwen3", 1 << 24),
        ("gpt2", 20_000),
        ("mistral", 1 << 24),
        ("mamba", 1 << 24),
    ],
)
def test_cached_turns_match_the_reference_whatever_is_evicted(family, cache_bytes, tmp_path):
    batch = Batch(policy_of(make_model(tmp_path, family)), cache_bytes)
    random = np.random.default_rng(0)
    sampling = Sampling(3, top_k=2)
    # More new tokens than one pass takes, and a prompt that is the start of another.
    prompts = [PROMPT, PROMPT[:9], *(make_prompt(200, seed) for seed in (1, 2, 3))]
    run(batch, requests := [Request(prompt, [1, 2], sampling) for prompt in prompts])
    for _ in range(3):
        chosen = [requests[i] for i in random.choice(len(requests), 4)]
        joining = [next_turn(each, -1, int(random.integers(3))) for each in chosen]
        joining.append(Request(PROMPT[: random.integers(1, 21)], [5], sampling))
        run(batch, joining[:2], steps=2)
        run(batch, joining[2:])
        requests += joining
    models = {0: load(tmp_path)}
    for request in requests:
        assert_matches(request.generations()[-1], request.prompt, sampling, models)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8)), st.integers(1, 40))
def test_the_cache_returns_a_true_prefix_and_keeps_to_its_size(sequences, room):
    def entries(tokens):
        """A value that tells the whole prefix, as real keys and values do."""
        values = np.cumsum((tokens + 1) * 4.0 ** np.arange(len(tokens)))
        return torch.tensor(values, dtype=torch.float32).view(-1, 1)

    cache = PrefixCache(4 * room)
    for tokens in (np.array(each, np.int32) for each in sequences):
        whole = entries(tokens)
        cache.add(tokens, lambda start, whole=whole: whole[..., start:, :])
        assert cache.bytes <= 4 * room
        found = torch.cat([whole[:0], *cache.find(tokens)])
        assert torch.equal(found, whole[: len(found)])
        assert len(found) == len(tokens) or room < 8

        cut = 1 + len(tokens) // 2
        cache.add_state(tokens[:cut], {"last": whole[cut - 1]})
        assert cache.bytes <= 4 * room
        length, state = cache.find_state(tokens)
        assert not length or torch.equal(state["last"], whole[length - 1])
        assert length >= cut or room < 9


@pytest.mark.parametrize("size", [1, 5, 128, 129, 1000])
def test_drawing_by_blocks_is_the_plain_inverse_of_the_cdf(size):
    draw = torch.Generator().manual_seed(size)
    probs = torch.rand(6, size, generator=draw) ** 8 * (torch.rand(6, size, generator=draw) < 0.3)
    probs[:, size // 2] += 0.01
    probs[0, :256] *= size < 256  # whole blocks without any mass
    uniforms = torch.rand(6, 500, generator=draw, dtype=torch.float64)
    ends = probs.double().cumsum(-1)
    plain = torch.searchsorted(ends, uniforms * ends[:, -1:], right=True)
    assert torch.equal(_invert_cdf(probs, uniforms), plain)

    edges = torch.tensor([[0, 1 - 2**-53]], dtype=torch.float64).expand(6, -1)
    assert probs.gather(1, _invert_cdf(probs, edges)).all()

"""What every engine promises. vLLM's own cases are here too, because an engine is slow to start."""

import asyncio
import ipaddress
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from rollbook_core.errors import ConfigError, ModelError, RunError
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling, Weights
from rollbook_sampler.engines.vllm.arguments import engine_arguments, longest_sequence
from rollbook_sampler.settings import SamplerSettings
from tests.support.engines import (
    TOLERANCE,
    Driver,
    assert_matches,
    make_prompt,
    more_tokens,
    reply_of,
    versions_of,
)
from tests.support.models import (
    EOS,
    VOCABULARY,
    load,
    make_adapter,
    make_model,
    make_tokenizer,
    reference_chosen,
    reference_logprobs,
)

ENGINES = ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]
PROMPT = make_prompt(70)  # longer than two of vLLM's cache blocks
PLAIN = Sampling(12)
LONG = Sampling(300)
MAX_PROMPT_TOKENS = 100
RANK = 6  # not one of vLLM's sizes
HIDDEN_EOS = list(range(2, 160))
SETTINGS = {
    "cool": {"temperature": 0.6},
    "hot": {"temperature": 1.3},
    "greedy": {"temperature": 0},
    "top_p": {"top_p": 0.8},
    "top_k": {"top_k": 5},
    "min_p": {"min_p": 0.2},
    "presence": {"presence_penalty": -1.5},
    "frequency": {"frequency_penalty": 0.7},
    "repetition": {"repetition_penalty": 1.4},
    "greedy_penalised": {"temperature": 0, "frequency_penalty": 0.5},
    "all": {
        "temperature": 0.7,
        "top_p": 0.9,
        "top_k": 30,
        "min_p": 0.05,
        "presence_penalty": 0.3,
        "frequency_penalty": -0.2,
        "repetition_penalty": 1.2,
    },
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model with tied embeddings, whose generation config would change every result."""
    folder = make_model(tmp_path_factory.mktemp("base"))
    hidden = {"do_sample": True, "temperature": 0.1, "top_k": 2, "repetition_penalty": 3.0}
    hidden |= {"max_new_tokens": 3, "eos_token_id": HIDDEN_EOS}
    (folder / "generation_config.json").write_text(json.dumps(hidden))
    return folder


@pytest.fixture(scope="module")
def reference(base):
    return load(base)


@pytest.fixture(scope="module")
def drivers(base):
    """Start each kind of engine once, and hand it out holding the model as named."""
    started = {}

    def get(name, kind, *, shared=True):
        if (name, kind) not in started:
            lora = {"use_peft": True, "lora_r": RANK} if kind == "lora" else {}
            sampler = SamplerSettings(
                engine=name,
                max_prompt_tokens=MAX_PROMPT_TOKENS,
                max_new_tokens=LONG.max_new_tokens,
            )
            started[name, kind] = Driver(base, ModelSettings(name=str(base), **lora), sampler)
        started[name, kind].update(0, None)
        return started[name, kind] if shared else started.pop((name, kind))

    yield get
    for driver in started.values():
        driver.close()


@pytest.fixture(params=ENGINES)
def name(request):
    return request.param


@pytest.fixture
def driver(drivers, name):
    return drivers(name, "full")


@pytest.fixture(params=["full", "lora"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    """For each kind, the folders of versions 1 to 3 and the references of versions 0 to 3."""
    root = tmp_path_factory.mktemp("versions")
    full = {v: make_model(root / f"full{v}", seed=v) for v in (1, 2, 3)}
    lora = {v: make_adapter(root / f"lora{v}", base, seed=v, rank=RANK) for v in (1, 2, 3)}
    return {
        "full": (full, {0: load(base)} | {v: load(folder) for v, folder in full.items()}),
        "lora": (lora, {0: load(base)} | {v: load(base, folder) for v, folder in lora.items()}),
    }


@pytest.fixture
def models(saved, kind):
    return saved[kind][1]


@pytest.fixture
def publish(saved, kind, tmp_path):
    """Load a version, always from one path, which is deleted as soon as the engine allows."""

    async def publish(engine, version):
        folder = shutil.copytree(saved[kind][0][version], tmp_path / "weights")
        await engine.update(version, Weights(kind, folder))
        shutil.rmtree(folder)

    return publish


@pytest.mark.parametrize("setting", SETTINGS)
def test_logprobs_are_those_of_the_distribution_asked_for(driver, reference, setting):
    sampling = Sampling(20, **SETTINGS[setting])
    generations = driver.generate(PROMPT, [1, 2, 2**63 - 1], sampling)
    assert len(generations) == 3
    for generation in generations:
        assert_matches(generation, PROMPT, sampling, {0: reference})


def test_requests_with_different_settings_share_a_batch(driver, reference):
    requests = [
        (make_prompt(5 + 7 * i, i), Sampling(6 + i, top_logprobs=i % 3, **changes))
        for i, changes in enumerate(SETTINGS.values())
    ]
    running = [driver.submit(driver.engine.generate(p, [1, 2], s)) for p, s in requests]
    for (prompt, sampling), future in zip(requests, running, strict=True):
        for generation in future.result():
            assert_matches(generation, prompt, sampling, {0: reference})
            [span] = generation.row.spans
            assert (0 if span.top_ids is None else span.top_ids.shape[1]) == sampling.top_logprobs


def test_greedy_takes_the_likeliest_token_whatever_the_seed(driver, reference):
    greedy = replace(PLAIN, temperature=0)
    for generation in driver.generate(PROMPT, [1, 2], greedy):
        lines = reference_logprobs(reference, generation.row.tokens, len(PROMPT), greedy)
        assert reply_of(generation) == lines.argmax(-1).tolist()


def test_the_models_generation_config_and_eos_have_no_effect(driver, reference):
    generations = driver.generate(PROMPT, range(48), Sampling(40))
    assert {(g.ending, len(reply_of(g))) for g in generations} == {("length", 40)}
    assert any(EOS in reply_of(generation)[:-1] for generation in generations)
    assert_matches(generations[0], PROMPT, Sampling(40), {0: reference})


def test_a_stop_token_ends_the_reply_and_stays_in_it(driver, reference):
    sampling = Sampling(8, stop_token_ids=tuple(range(200, 230)))
    generations = driver.generate(PROMPT, range(16), sampling)
    assert {generation.ending for generation in generations} == {"stop", "length"}
    for generation in generations:
        *before, last = reply_of(generation)
        assert not set(before) & set(sampling.stop_token_ids)
        assert (generation.ending == "stop") == (last in sampling.stop_token_ids)
        assert generation.ending == "stop" or len(before) == 7
        assert_matches(generation, PROMPT, sampling, {0: reference})


def test_a_stop_token_that_uses_up_the_budget_is_a_stop(driver):
    sampling = Sampling(1, stop_token_ids=tuple(range(VOCABULARY)))
    [generation] = driver.generate(PROMPT, [1], sampling)
    assert (generation.ending, len(reply_of(generation))) == ("stop", 1)


@pytest.mark.parametrize("top_k", [0, 3])
@torch.no_grad()
def test_top_logprobs_are_the_best_tokens_in_order(driver, reference, top_k):
    sampling = Sampling(12, temperature=0.6, top_k=top_k, top_logprobs=5)
    for generation in driver.generate(PROMPT, [1, 2, 3], sampling):
        [span] = generation.row.spans
        best = reference_logprobs(reference, generation.row.tokens, len(PROMPT), sampling).topk(5)
        assert span.top_ids.shape == (12, 5)
        assert (span.top_ids.dtype, span.top_logprobs.dtype) == (np.int32, np.float32)
        np.testing.assert_allclose(span.top_logprobs, best.values, atol=TOLERANCE)
        kept = best.values.isfinite().numpy()
        assert (span.top_ids[kept] == best.indices.numpy()[kept]).all()


def test_a_seed_gives_the_same_tokens_whatever_else_is_in_the_batch(driver):
    [alone] = driver.generate(PROMPT, [7], PLAIN)
    other = driver.submit(driver.engine.generate(make_prompt(9, 1), [7, 8], Sampling(60)))
    in_company = driver.generate(PROMPT, [5, 7, 6, 7], PLAIN)
    other.result()
    assert reply_of(in_company[1]) == reply_of(in_company[3]) == reply_of(alone)


def test_seeds_that_differ_in_any_bit_give_different_replies(driver):
    seeds = [0, 1, 1 + 2**32, 1 + 2**62, 2**63 - 1]
    assert len({tuple(reply_of(g)) for g in driver.generate(PROMPT, seeds, PLAIN)}) == len(seeds)


@torch.no_grad()
def test_tokens_are_drawn_as_often_as_their_logprobs_say(driver, reference):
    prompt, sampling, draws = PROMPT[:4], Sampling(1, temperature=0.4, top_k=8), 1000
    tokens = [reply_of(g)[0] for g in driver.generate(prompt, range(draws), sampling)]
    counts = np.bincount(tokens, minlength=VOCABULARY)
    expected = draws * reference_logprobs(reference, [*prompt, 0], 4, sampling)[0].exp().numpy()
    kept = expected > 0
    assert counts[~kept].sum() == 0
    # Chi-squared with 7 degrees of freedom exceeds 29.9 once in 10,000 times.
    assert ((counts[kept] - expected[kept]) ** 2 / expected[kept]).sum() < 29.9


def test_a_prompt_is_not_tokenised_again(driver, reference):
    tokenizer = make_tokenizer()
    prompt = np.array(tokenizer.convert_tokens_to_ids(["he", "llo"]), np.int32)
    assert len(tokenizer.encode(tokenizer.decode(prompt), add_special_tokens=False)) == 1
    [generation] = driver.generate(prompt, [1], PLAIN)
    assert_matches(generation, prompt, PLAIN, {0: reference})


@pytest.mark.parametrize("length", [2, len(PROMPT), MAX_PROMPT_TOKENS + LONG.max_new_tokens])
@torch.no_grad()
def test_score_gives_plain_logprobs_even_of_a_cached_prompt(driver, reference, length):
    tokens = make_prompt(length)
    driver.generate(tokens[:MAX_PROMPT_TOKENS], [1], Sampling(1, temperature=0.5))
    scores = driver.score(tokens)
    assert scores.dtype == np.float32
    expected = reference_chosen(reference, tokens, 1, PLAIN)
    np.testing.assert_allclose(scores, expected, atol=TOLERANCE)


def test_every_sampled_token_is_counted(driver):
    before = driver.engine.sampled_tokens
    generations = driver.generate(PROMPT, [1, 1, 2, 3], Sampling(9, stop_token_ids=(*range(40),)))
    assert driver.engine.sampled_tokens - before == sum(g.row.sampled_tokens for g in generations)


@torch.no_grad()
def test_after_each_update_the_same_prompt_gives_a_fresh_models_logprobs(
    drivers, name, kind, models, publish
):
    driver = drivers(name, kind)

    def check(version, model):
        for generation in driver.generate(PROMPT, [1, 2], PLAIN):
            assert versions_of(generation) == [version]
            assert_matches(generation, PROMPT, PLAIN, {version: model})
        expected = reference_chosen(model, PROMPT, 1, PLAIN)
        np.testing.assert_allclose(driver.score(PROMPT), expected, atol=TOLERANCE)

    check(0, models[0])
    for version in (1, 2):
        driver.run(publish(driver.engine, version))
        check(version, models[version])
    driver.update(9, None)
    check(9, models[0])


@pytest.mark.parametrize(
    "penalties",
    [{"repetition_penalty": 1.3}, {"presence_penalty": 0.5, "frequency_penalty": 0.3}],
    ids=["repetition", "counts"],
)
def test_updates_in_flight_label_each_token_with_the_version_that_drew_it(
    drivers, name, kind, models, publish, penalties
):
    # vLLM goes on sampling in its own process while the test prepares an update.
    budget = LONG.max_new_tokens if name == "vllm" else 60
    driver, sampling = drivers(name, kind), Sampling(budget, top_logprobs=2, **penalties)

    async def scenario(engine):
        groups = []
        for version in (1, 2, 3):
            groups.append(asyncio.create_task(engine.generate(PROMPT, [version], sampling)))
            await more_tokens(engine, 8 * version)
            await publish(engine, version)
        return await asyncio.gather(*groups)

    generations = [generation for [generation] in driver.run(scenario(driver.engine))]
    for generation in generations:
        assert (generation.ending, generation.row.sampled_tokens) == ("length", budget)
        assert versions_of(generation) == sorted(set(versions_of(generation)))
        assert all(len(span.top_ids) == len(span.logprobs) for span in generation.row.spans)
        assert_matches(generation, PROMPT, sampling, models)
    if (name, kind) == ("vllm", "lora") and sampling.frequency_penalty:
        assert [versions_of(generation) for generation in generations] == [[0], [1], [2]]
    else:
        assert versions_of(generations[0])[0] == 0
        assert len(versions_of(generations[0])) >= 3


@torch.no_grad()
def test_a_version_can_be_scored_while_requests_run(drivers, name, kind, models, publish):
    driver = drivers(name, kind)
    driver.run(publish(driver.engine, 1))
    running = driver.submit(driver.engine.generate(PROMPT, [1, 2, 3], LONG))
    driver.run(more_tokens(driver.engine, 3))
    scores = driver.score(tokens := make_prompt(24, 1))
    running.cancel()
    np.testing.assert_allclose(
        scores, reference_chosen(models[1], tokens, 1, PLAIN), atol=TOLERANCE
    )


def test_cancelling_frees_the_rows_and_spares_other_requests(driver, reference):
    async def scenario(engine):
        doomed = asyncio.create_task(engine.generate(PROMPT, range(4), LONG))
        spared = asyncio.create_task(engine.generate(PROMPT, [9], Sampling(30)))
        await more_tokens(engine, 10)
        doomed.cancel()
        with pytest.raises(asyncio.CancelledError):
            await doomed
        return await spared

    [spared] = driver.run(scenario(driver.engine))
    assert_matches(spared, PROMPT, Sampling(30), {0: reference})
    before = driver.engine.sampled_tokens
    driver.generate(PROMPT, [1], PLAIN)
    assert driver.engine.sampled_tokens - before == PLAIN.max_new_tokens
    if driver.name == "vllm":
        assert not driver.engine._llm.output_processor.has_unfinished_requests()


@pytest.mark.vllm
def test_vllm_prefills_a_groups_prompt_once(drivers, monkeypatch):
    driver, cached = drivers("vllm", "full"), {}
    generate = driver.engine._llm.generate

    async def spy(*arguments, **options):
        async for output in generate(*arguments, **options):
            cached[output.request_id] = output.num_cached_tokens
            yield output

    monkeypatch.setattr(driver.engine._llm, "generate", spy)
    driver.generate(PROMPT, range(4), PLAIN)
    assert sorted(cached.values()) == [0, 64, 64, 64]


@pytest.mark.vllm
@pytest.mark.parametrize("kind", ["lora"])
def test_vllm_keeps_no_old_adapters_and_survives_a_bad_one(drivers, publish, models, tmp_path):
    driver = drivers("vllm", "lora")
    for version in (1, 2, 3):
        driver.run(publish(driver.engine, version))
    with pytest.raises(ModelError, match="could not load"):
        driver.update(4, Weights("lora", tmp_path))
    assert len(driver.run(driver.engine._llm.list_loras())) == 1
    assert len(os.listdir(driver.engine._scratch.name)) == 1
    [generation] = driver.generate(PROMPT, [1], PLAIN)
    assert_matches(generation, PROMPT, PLAIN, {3: models[3]})


@pytest.mark.vllm
def test_vllm_reloads_experts_and_stops_after_a_failed_reload(tmp_path):
    base, newer = (make_model(tmp_path / str(seed), "qwen3_moe", seed=seed) for seed in (0, 1))
    driver = Driver(base, ModelSettings(name=str(base)), SamplerSettings(engine="vllm"))
    try:
        driver.update(1, Weights("full", newer))
        [generation] = driver.generate(PROMPT, [1], PLAIN)
        assert_matches(generation, PROMPT, PLAIN, {1: load(newer)})

        unfinished = driver.submit(driver.engine.generate(PROMPT, [1], LONG))
        driver.run(more_tokens(driver.engine, 1))
        with pytest.raises(ModelError, match="could not load"):
            driver.update(2, Weights("full", tmp_path))
        with pytest.raises(RunError, match="was closed"):
            unfinished.result(timeout=60)
    finally:
        driver.close()


@pytest.mark.vllm
def test_vllm_listens_on_loopback_alone(drivers):
    drivers("vllm", "full")
    processes = [psutil.Process(), *engine_processes(psutil.Process())]
    assert len(processes) > 1
    addresses = {each.laddr.ip for process in processes for each in process.net_connections()}
    assert all(ipaddress.ip_address(a.removeprefix("::ffff:")).is_loopback for a in addresses)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"enforce_eagre": True}, "vllm_args.enforce_eagre .* Did you mean enforce_eager"),
        ({"worker_extension_cls": "mine"}, "vllm_args.worker_extension_cls is set by Rollbook"),
        ({"max_num_seqs": -1}, "max_num_seqs"),
    ],
)
def test_vllm_names_a_bad_argument_before_it_starts(base, arguments, message):
    sampler = SamplerSettings(engine="vllm", vllm_args=arguments)
    with pytest.raises(ConfigError, match=message):
        asyncio.run(sampler.backend.start(base, ModelSettings(name=str(base)), sampler))


OWNER = """
import asyncio, pathlib, sys
from rollbook_core.settings import ModelSettings
from rollbook_sampler.settings import SamplerSettings

async def main(folder):
    model, sampler = ModelSettings(name=folder), SamplerSettings(engine="vllm")
    engine = await sampler.backend.start(pathlib.Path(folder), model, sampler)
    print(engine._scratch.name, flush=True)
    sys.stdin.read()

asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.vllm
def test_vllm_dies_with_its_owner(base):
    command = [sys.executable, "-c", OWNER, str(base)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        scratch = Path(owner.stdout.readline().decode().strip())
        assert scratch.is_absolute()
        assert scratch.is_dir()
        children = engine_processes(psutil.Process(owner.pid))
        assert children
        owner.kill()
    psutil.wait_procs(children, timeout=20)
    assert not [child for child in children if is_alive(child)]
    assert not scratch.exists()


def test_vllm_on_a_gpu_gets_its_layout_and_none_of_the_cpu_settings(tiny_model):
    model = ModelSettings(name="m", use_peft=True, lora_r=24)
    sampler = SamplerSettings(
        inf_tp_size=4, inf_ep_size=4, inf_mem_ratio=0.7, vllm_args={"max_loras": 3}
    )
    arguments = engine_arguments(tiny_model, model, sampler, on_cpu=False)
    expected = {
        "dtype": "bfloat16",
        "tensor_parallel_size": 4,
        "enable_expert_parallel": True,
        "gpu_memory_utilization": 0.7,
        "max_lora_rank": 32,
        "max_loras": 3,
    }
    assert {key: arguments[key] for key in expected} == expected
    assert not arguments.keys() & {"enforce_eager", "block_size", "kv_cache_memory_bytes"}


@pytest.mark.parametrize("changes", [{"lora_r": 513}, {"torch_dtype": "float32"}])
def test_vllm_refuses_an_adapter_that_it_cannot_serve(tiny_model, changes):
    model = ModelSettings(name="m", use_peft=True, **changes)
    with pytest.raises(ConfigError, match=f"model.{next(iter(changes))}"):
        engine_arguments(tiny_model, model, SamplerSettings(), on_cpu=False)


def test_vllm_on_a_cpu_refuses_expert_parallelism(tiny_model):
    sampler = SamplerSettings(inf_tp_size=2, inf_ep_size=2)
    with pytest.raises(ConfigError, match="inf_ep_size"):
        engine_arguments(tiny_model, ModelSettings(name="m"), sampler, on_cpu=True)


def test_vllm_reserves_no_more_context_than_the_run_or_the_model_has():
    sampler = SamplerSettings(max_prompt_tokens=100, max_new_tokens=50)
    assert [longest_sequence(sampler, context) for context in (4096, 128)] == [151, 128]


def test_closing_fails_unfinished_requests_and_leaves_no_process(drivers, name):
    driver = drivers(name, "full", shared=False)
    before = engine_processes(psutil.Process())
    unfinished = driver.submit(driver.engine.generate(PROMPT, [1], LONG))
    driver.run(more_tokens(driver.engine, 1))
    driver.run(driver.engine.close())
    with pytest.raises(RunError, match="was closed"):
        unfinished.result(timeout=60)
    assert len(before) - len(engine_processes(psutil.Process())) == (name == "vllm")
    driver.close()


def engine_processes(parent):
    children = parent.children(recursive=True)
    return [child for child in children if is_alive(child) and "VLLM" in child.name()]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

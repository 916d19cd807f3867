"""What is special to the vLLM engine: its arguments, its adapters and its processes."""

import asyncio
import ipaddress
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from rollbook_core.errors import ConfigError, ModelError, RunError
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling, Weights
from rollbook_core.weights.patches import Change
from rollbook_sampler.engines.vllm.arguments import engine_arguments, longest_sequence
from rollbook_sampler.settings import SamplerSettings
from tests.support.engines import (
    MAX_NEW_TOKENS,
    Driver,
    assert_matches,
    make_prompt,
    more_tokens,
    sample_across_updates,
    versions_of,
)
from tests.support.models import (
    load,
    make_model,
)

PROMPT = make_prompt(70)  # longer than two of vLLM's cache blocks
PLAIN = Sampling(12)
LONG = Sampling(MAX_NEW_TOKENS)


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
def test_vllm_aborts_a_cancelled_request(drivers):
    driver = drivers("vllm", "full")
    running = driver.submit(driver.engine.generate(PROMPT, range(4), LONG))
    driver.run(more_tokens(driver.engine, 10))
    running.cancel()
    driver.generate(PROMPT, [1], PLAIN)
    assert not driver.engine._llm.output_processor.has_unfinished_requests()


@pytest.mark.vllm
@pytest.mark.parametrize("kind", ["lora"])
def test_vllm_keeps_a_rollout_on_its_adapter_if_penalties_count_tokens(drivers, publish, models):
    sampling = Sampling(MAX_NEW_TOKENS, presence_penalty=0.5, frequency_penalty=0.3)
    generations = sample_across_updates(drivers("vllm", "lora"), publish, PROMPT, sampling)
    assert [versions_of(generation) for generation in generations] == [[0], [1], [2]]
    for generation in generations:
        assert (generation.ending, generation.row.sampled_tokens) == ("length", MAX_NEW_TOKENS)
        assert_matches(generation, PROMPT, sampling, models)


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
def test_vllm_reloads_experts_and_leaves_no_process_after_a_failed_reload(tmp_path):
    base, newer = (make_model(tmp_path / str(seed), "qwen3_moe", seed=seed) for seed in (0, 1))
    others = len(engine_processes(psutil.Process()))
    driver = Driver(base, ModelSettings(name=str(base)), SamplerSettings(engine="vllm"))
    try:
        assert len(engine_processes(psutil.Process())) == others + 1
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
    assert len(engine_processes(psutil.Process())) == others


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
def test_vllm_names_a_bad_argument_before_it_starts(engine_model, arguments, message):
    sampler = SamplerSettings(engine="vllm", vllm_args=arguments)
    model = ModelSettings(name=str(engine_model))
    with pytest.raises(ConfigError, match=message):
        asyncio.run(sampler.backend.start(engine_model, model, sampler))


OWNER = """
import asyncio, pathlib, sys
from rollbook_core.models.settings import ModelSettings
from rollbook_sampler.settings import SamplerSettings

async def main(folder):
    model, sampler = ModelSettings(name=folder), SamplerSettings(engine="vllm")
    engine = await sampler.backend.start(pathlib.Path(folder), model, sampler)
    print(engine._scratch.name, flush=True)
    sys.stdin.read()

asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.vllm
def test_vllm_dies_with_its_owner(engine_model):
    command = [sys.executable, "-c", OWNER, str(engine_model)]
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


def engine_processes(parent):
    children = parent.children(recursive=True)
    return [child for child in children if is_alive(child) and "VLLM" in child.name()]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.vllm
@pytest.mark.parametrize(
    "take",
    [
        lambda whole: whole[2:4],
        lambda whole: whole.narrow(2, 3, 4),
        lambda whole: whole[1].T.contiguous(),
        lambda whole: whole[:, 1:2, 1::2].permute(2, 0, 1),
    ],
)
def test_a_patch_reaches_whatever_slice_a_rank_takes(take):
    from rollbook_sampler.engines.vllm.patching import _SparseCopies

    whole = torch.arange(1.0, 211).view(5, 6, 7)
    held, positions = take(whole).clone(), torch.arange(0, 210, 4)
    with _SparseCopies([Change("w", whole.shape, positions, -whole.take(positions))]) as copies:
        held.copy_(take(copies.stand_ins[0][1]))
    assert torch.equal(held, take(whole.put(positions, -whole.take(positions))))

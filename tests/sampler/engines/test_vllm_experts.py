"""The experts that real vLLM records, against the model run on each row alone."""

import asyncio

import numpy as np
import pytest

from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling, Weights
from rollbook_sampler.engines.vllm import launch
from rollbook_sampler.engines.vllm.requests import Reply
from rollbook_sampler.engines.vllm.weights import Target
from rollbook_sampler.settings import SamplerSettings
from tests.support.engines import Driver, make_prompt, more_tokens, versions_of
from tests.support.mixtures import assert_experts_match, make_mixture
from tests.support.models import load

pytestmark = pytest.mark.vllm
PROMPT = make_prompt(70)  # two whole blocks of the prefix cache


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixtures")
    return [make_mixture(root / str(n), seed=n, mlp_only_layers=[0]) for n in (0, 1)]


@pytest.fixture(scope="module")
def driver(folders):
    ours = launch.engine_config

    def recording(*arguments):
        config = ours(*arguments)
        config.aux_output_config.enable_return_routed_experts = True
        config.parallel_config.worker_extension_cls = "tests.support.vllm_experts.Extension"
        return config

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "engine_config", recording)
        model = ModelSettings(name=str(folders[0]))
        driver = Driver(folders[0], model, SamplerSettings(engine="vllm"))
    yield driver
    driver.close()


def across(driver, change):
    async def scenario(engine):
        running = asyncio.create_task(engine.generate(PROMPT, [1], Sampling(80)))
        await more_tokens(engine, 3)
        await change(engine)
        return await running

    return driver.run(scenario(driver.engine))[0]


def test_a_rollout_that_moves_to_another_adapter_keeps_what_it_had(driver, folders, monkeypatch):
    """A CPU serves no adapter on a mixture, so both versions are the model as named."""
    driver.update(0, None)
    loader, keep, given = driver.engine._loader, Reply.keep_experts, []

    def watched(reply, last):
        keep(reply, last)
        given.append(len(reply._experts[-1]))

    async def move(_engine):
        loader.current = Target(1)

    monkeypatch.setattr(Reply, "keep_experts", watched)
    monkeypatch.setattr(loader, "current", Target(0))
    row = across(driver, move).row
    assert given == [row.spans[0].stop - 1, len(row.spans[1].logprobs)]
    assert_experts_match(row, dict.fromkeys((0, 1), load(folders[0])))


def test_a_group_a_cached_turn_and_an_update_in_flight(driver, folders):
    driver.update(0, None)
    models = dict(enumerate(map(load, folders)))
    made = driver.generate(PROMPT, [1, 2, 3], Sampling(30))
    made += driver.generate(np.append(made[0].row.tokens, PROMPT[:4]), [4], Sampling(1))
    assert len(driver.score(PROMPT[:9])) == 8
    made.append(across(driver, lambda engine: engine.update(1, Weights("full", folders[1]))))
    assert versions_of(made[-1]) == [0, 1]
    for generation in made:
        assert_experts_match(generation.row, models)

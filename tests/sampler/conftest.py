"""Engines that the sampler's tests share, because some take half a minute to start."""

import json

import pytest

from rollbook_core.models.settings import ModelSettings
from rollbook_sampler.settings import SamplerSettings
from tests.support.engines import LORA_RANK, MAX_NEW_TOKENS, MAX_PROMPT_TOKENS, Driver
from tests.support.models import make_model


@pytest.fixture(scope="session")
def engine_model(tmp_path_factory):
    """The weights of `tiny_model`, with a generation config that would change every result."""
    folder = make_model(tmp_path_factory.mktemp("engine-model"))
    config = {"do_sample": True, "temperature": 0.1, "top_k": 2, "repetition_penalty": 3.0}
    config |= {"max_new_tokens": 3, "eos_token_id": list(range(2, 160))}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def drivers(engine_model):
    """A function that returns an engine at version 0, for `full` or `lora` weights."""
    started = {}

    def get(name, kind, *, shared=True):
        if (name, kind) not in started:
            lora = {"use_peft": True, "lora_r": LORA_RANK} if kind == "lora" else {}
            sampler = SamplerSettings(
                engine=name,
                max_prompt_tokens=MAX_PROMPT_TOKENS,
                max_new_tokens=MAX_NEW_TOKENS,
                max_turns=2,  # which turns on the prefix cache
            )
            model = ModelSettings(name=str(engine_model), **lora)
            started[name, kind] = Driver(engine_model, model, sampler)
        started[name, kind].update(0, None)
        return started[name, kind] if shared else started.pop((name, kind))

    yield get
    for driver in started.values():
        driver.close()

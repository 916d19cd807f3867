"""An engine that begins with the adapter that its run goes on from."""

import asyncio
from contextlib import AsyncExitStack

import numpy as np
import peft
import pytest
import torch

from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.images import no_blobs
from rollbook_core.types import Sampling
from rollbook_sampler.job import SamplerJob
from rollbook_sampler.settings import SamplerSettings
from tests.support.engines import ENGINES, assert_matches
from tests.support.models import load


@pytest.mark.parametrize("engine", ENGINES)
def test_version_0_is_the_base_with_the_adapter(engine, tiny_model, tmp_path):
    patterns = {"rank_pattern": {"q_proj": 12}, "alpha_pattern": {"layers.1.mlp.up_proj": 30}}
    torch.manual_seed(0)
    targets = ["q_proj", "v_proj", "up_proj"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **patterns)
    stock = peft.get_peft_model(load(tiny_model), config)
    stock.save_pretrained(tmp_path)
    model = ModelSettings(name=str(tiny_model), use_peft=True, adapter=str(tmp_path))
    sampler = SamplerSettings(engine=engine, max_prompt_tokens=20, max_new_tokens=8)
    prompt, sampling = np.arange(50, 60, dtype=np.int32), Sampling(8)

    async def sample():
        async with AsyncExitStack() as stack:
            job = SamplerJob(model, sampler, 0, None, None)
            started = await job.start_engine(stack, model, no_blobs)
            return await started.generate(prompt, [1], sampling)

    assert_matches(*asyncio.run(sample()), prompt, sampling, {0: stock})

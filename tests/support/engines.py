"""Driving an engine from plain tests, and checking its rows against reference models."""

import asyncio
import threading

import numpy as np
import pytest
import torch

from rollbook.selftest.checks.engines import more_tokens
from rollbook.selftest.models import make_prompt as make_prompt
from rollbook_sampler.engines.registry import BACKENDS
from tests.support.models import reference_chosen

TOLERANCE = 2e-4
MAX_PROMPT_TOKENS, MAX_NEW_TOKENS = 100, 300  # of the engines that tests share
LORA_RANK = 6  # not one of vLLM's sizes
# Every registered engine's name, as a parameter. vLLM's tests run in an environment of their own.
ENGINES = [
    pytest.param(backend.name, marks=[pytest.mark.vllm] if backend.package == "vllm" else [])
    for backend in BACKENDS
]


class Driver:
    """An engine on an event loop that is not the main thread's, as in a Ray actor."""

    def __init__(self, folder, model, sampler, *read):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.engine = self.run(sampler.backend.start(folder, model, sampler, *read))

    def submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine):
        return self.submit(coroutine).result()

    def generate(self, prompt, seeds, sampling):
        return self.run(self.engine.generate(prompt, seeds, sampling))

    def update(self, version, weights):
        self.run(self.engine.update(version, weights))

    def score(self, tokens):
        return self.run(self.engine.score(tokens))

    def close(self):
        self.run(self.engine.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def sample_across_updates(driver, publish, prompt, sampling):
    """Three times, start a rollout and load the next version under it. Return the rollouts."""

    async def scenario(engine):
        groups = []
        for version in (1, 2, 3):
            groups.append(asyncio.create_task(engine.generate(prompt, [version], sampling)))
            await more_tokens(engine, 8 * version)
            await publish(engine, version)
        return await asyncio.gather(*groups)

    return [generation for [generation] in driver.run(scenario(driver.engine))]


def reply_of(generation):
    return generation.row.tokens[generation.row.spans[0].start :].tolist()


def versions_of(generation):
    return [span.version for span in generation.row.spans]


@torch.no_grad()
def assert_matches(generation, prompt, sampling, models):
    """The spans tile the reply, and each has the log-probs of `models[its version]`."""
    row, start = generation.row, len(prompt)
    assert row.tokens.dtype == np.int32
    assert row.tokens[:start].tolist() == prompt.tolist()
    assert 0 < len(row.tokens) - start <= sampling.max_new_tokens
    assert [span.start for span in row.spans] == [start] + [span.stop for span in row.spans[:-1]]
    assert row.spans[-1].stop == len(row.tokens)
    for span in row.spans:
        assert span.logprobs.dtype == np.float32
        assert span.start < span.stop
        expected = reference_chosen(models[span.version], row.tokens[: span.stop], start, sampling)
        np.testing.assert_allclose(span.logprobs, expected[span.start - start :], atol=TOLERANCE)

"""In bfloat16, each engine holds the learner's very bits, and a loader that fails is caught."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from rollbook_core.errors import AgreementError
from rollbook_core.types import Probe
from rollbook_sampler.agreement import ProbeCheck, check_weights
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage.weights.transport import Held
from tests.support.engines import ENGINES, Driver, make_prompt
from tests.support.learning import make_groups, make_policy, train
from tests.support.models import load, make_model
from tests.support.weights import Channel, assert_same_bits

PROMPT = make_prompt(24)


class Bench:
    def __init__(self, folder, engine, lora):
        self.base = make_model(folder / "base", "qwen2", dtype=torch.bfloat16)
        self.policy = make_policy(self.base, lora=lora, dtype="bfloat16")
        self.channel, self._groups = Channel(folder), make_groups(load(self.base), [[3, 6]])
        self.driver = Driver(self.base, self.policy.settings, SamplerSettings(engine=engine))

    def step(self, rate=1e-6):
        train(self.policy, self._groups, {"loss": "CrossEntropy"}, learning_rate=rate)
        return self.channel.publish(self.policy)

    def check(self, weights):
        self.driver.run(check_weights(self.driver.engine, 1, weights))

    def gap(self):
        with self.policy.engine.autocast():
            return np.abs(self.driver.score(PROMPT) - self.policy.lm.score(PROMPT)).mean()


def without_one_tensor(weights, name, stale):
    """What a loader that misses a tensor ends up with."""
    folder = shutil.copytree(weights.folder, weights.folder.with_suffix(".missed"))
    [file] = folder.glob("*.safetensors")
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    tensors = {key: values.clone() for key, values in load_file(file).items()}
    [key] = [key for key in tensors if key.endswith(name)]
    save_file(tensors | {key: stale(tensors[key])}, file, metadata)
    return replace(weights, folder=folder)


@pytest.mark.parametrize("engine", ENGINES)
def test_patches_give_the_learners_bits_and_a_failed_load_shows_at_once(engine, tmp_path):
    bench, name = Bench(tmp_path, engine, lora=False), "layers.1.self_attn.k_proj.weight"
    driver, channel = bench.driver, bench.channel
    try:
        assert driver.engine.takes_patches
        first = channel.receive(held := bench.step())
        assert bench.gap() < 0.06, "log-probs would not show that this version is not loaded"
        with pytest.raises(AgreementError, match=r"and \d+ more\. Its weight loader did nothing"):
            bench.check(first)
        stale = load_file(bench.base / "model.safetensors")[f"model.{name}"]
        driver.update(1, without_one_tensor(first, name, lambda _: stale))
        with pytest.raises(AgreementError, match=rf"numbers in \S*{name}(?!.* more)"):
            bench.check(first)
        driver.update(1, first)
        bench.check(first)

        for version, steps in enumerate([1, 2, 1], 2):
            manifests = [bench.step(1e-5) for _ in range(steps)]
            patch, held = channel.receive(manifests[-1], Held(held, None)), manifests[-1]
            assert patch.kind == "patch"
            with pytest.raises(AgreementError):
                bench.check(patch)
            driver.update(version, patch)
            bench.check(patch)
        patched = driver.score(PROMPT)
        if engine == "transformers":
            masters = bench.policy.lm.model.state_dict()
            ours = driver.engine._policy.lm.model.state_dict()
            assert_same_bits(ours, {key: values.bfloat16() for key, values in masters.items()})
        driver.update(0, None)
        bench.check(None)
        assert not np.array_equal(driver.score(PROMPT), patched)
        driver.update(5, whole := channel.receive(held))
        bench.check(whole)
        np.testing.assert_array_equal(driver.score(PROMPT), patched)
    finally:
        driver.close()


@pytest.mark.parametrize("engine", ENGINES)
def test_an_adapter_that_is_not_loaded_whole_shows_at_once(engine, tmp_path):
    bench = Bench(tmp_path, engine, lora=True)
    try:
        for version in (1, 2):
            adapter = bench.channel.receive(bench.step())
            with pytest.raises(AgreementError, match="did nothing"):
                bench.check(adapter)
            name = "layers.1.self_attn.v_proj.lora_B.weight"
            bench.driver.update(version, without_one_tensor(adapter, name, torch.zeros_like))
            assert bench.gap() < 0.06
            with pytest.raises(AgreementError, match=r"layers?.1\b(?!.* more)"):
                bench.check(adapter)
            bench.driver.update(version, adapter)
            bench.check(adapter)
    finally:
        bench.driver.close()


def test_one_bad_probe_after_a_good_one_is_let_pass_and_unlikely_tokens_are_not_compared(drivers):
    driver = drivers("transformers", "full")
    check = ProbeCheck(driver.engine, driver.engine._policy._settings, None)
    exact = driver.score(PROMPT)

    def gap(logprobs):
        return driver.run(check.gap(1, Probe(PROMPT.tolist(), logprobs.tolist(), 1e-3)))

    with pytest.raises(AgreementError, match="Likely cause"):
        gap(exact + 0.01)
    assert gap(np.where(np.arange(len(exact)) < 15, -22, exact)) == 0
    assert [gap(exact + 0.01), gap(exact), gap(exact + 0.01)] == [None, 0, None]
    with pytest.raises(AgreementError, match="Likely cause"):
        gap(exact + 0.01)


@pytest.mark.parametrize(
    ("tolerance", "errors", "passes"),
    [(0.25, [9], True), (0.25, [9, 9], False), (0.25, [np.nan], False), (1e-3, [0.1], False)],
)
def test_only_bfloat16_spares_a_token_and_only_one(drivers, tolerance, errors, passes):
    driver = drivers("transformers", "full")
    theirs = driver.score(PROMPT)
    ours = theirs + np.pad(errors, (0, len(theirs) - len(errors)))
    engine = SimpleNamespace(score=AsyncMock(return_value=ours))
    check = ProbeCheck(engine, driver.engine._policy._settings, None)
    probe = Probe(PROMPT.tolist(), theirs.tolist(), tolerance)

    with nullcontext() if passes else pytest.raises(AgreementError, match="Likely cause"):
        assert driver.run(check.gap(1, probe)) == 0

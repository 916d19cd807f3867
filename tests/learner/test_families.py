"""Each family of docs/reference/models.md, from its first rollout to its export."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollbook_core.errors import ModelError
from rollbook_core.models.fast_paths import CHUNKED_LOGITS, PREFIX_SHARING, SHARED_DECODING
from rollbook_core.models.hub import refuse_quantised
from rollbook_core.models.lora import save_merged
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import BY_MODEL_TYPE
from rollbook_core.types import Sampling, Trajectory, Weights
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_sampler.engines.transformers.policy import Policy as SamplerPolicy
from rollbook_sampler.settings import SamplerSettings
from tests.learner.parallel.cases import EVERY_FAMILY
from tests.support.engines import Driver
from tests.support.families import IN_VLLM, TITLES, load_stock, make_family
from tests.support.learning import train
from tests.support.models import reference_chosen
from tests.support.records import group
from tests.support.weights import Channel, read_tensors, save_as_model

MANUAL = Path(__file__).parents[2] / "docs" / "reference" / "models.md"
PROMPT, SAMPLING = np.arange(50, 64, dtype=np.int32), Sampling(4)
FAST = {"learning_rate": 1e-2, "weight_decay": 0.1}
NOT_TEXT = re.compile(r"vis(ion|ual)|projector|connector|merger|audio")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: make_family(tmp_path_factory.mktemp(family), family))


def settings_of(folder, **keys):
    """As the driver gives them to workers when no task has a picture."""
    return ModelSettings(name=str(folder), freeze_vision_modules=True, **keys)


def as_group(generations):
    rollouts = [Trajectory((each.row,), "", "stop", SAMPLING, 0) for each in generations]
    return group([0.0, 1.0], rollouts)


@torch.no_grad()
def assert_all_agree(generations, policy, stock):
    for row in (each.row for each in generations):
        [span] = row.spans
        plain = reference_chosen(stock, row.tokens, len(PROMPT), SAMPLING)
        learnt = policy.lm.score(row.tokens)[len(PROMPT) - 1 :]
        for left, right in ((span.logprobs, learnt), (span.logprobs, plain), (learnt, plain)):
            np.testing.assert_allclose(left, right, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", TITLES)
def test_a_family_samples_trains_publishes_resumes_and_exports(folder_of, family, lora, tmp_path):
    base, out = folder_of(family), tmp_path / "export"
    settings, learner = settings_of(base, use_peft=lora), LearnerSettings(**FAST)
    policy, channel = Policy(settings, learner, 0), Channel(tmp_path)
    driver, stock = Driver(base, settings, SamplerSettings()), load_stock(base)
    try:
        first = driver.generate(PROMPT, [1, 2], SAMPLING)
        assert_all_agree(first, policy, stock)
        before = driver.score(first[0].row.tokens)
        train(policy, [as_group(first)], **FAST)
        weights: Weights = channel.receive(channel.publish(policy))
        driver.update(1, weights)
        assert driver.run(driver.engine.differing(weights)) == []
        assert np.abs(driver.score(first[0].row.tokens) - before).max() > 0.01
        second = driver.generate(PROMPT, [3, 4], SAMPLING)
    finally:
        driver.close()

    if lora:
        assert_all_agree(second, policy, peft.PeftModel.from_pretrained(stock, weights.folder))
        save_merged(base, settings, weights.folder, out, torch.float32)
    else:
        save_as_model(policy, out)
    assert_all_agree(second, policy, load_stock(out))
    went_in, came_out = (load_file(each / "model.safetensors") for each in (base, out))
    assert went_in.keys() == came_out.keys()
    assert all(torch.equal(came_out[key], went_in[key]) for key in filter(NOT_TEXT.search, went_in))
    configs = [json.loads((each / "config.json").read_text()) for each in (base, out)]
    assert configs[0]["architectures"] == configs[1]["architectures"]

    policy.save_checkpoint(checkpoint := tmp_path / "checkpoint")
    assert not any(map(NOT_TEXT.search, read_tensors(checkpoint, "optimizer")))
    resumed = Policy(settings, learner, 0, checkpoint=checkpoint)
    for each in (policy, resumed):
        train(each, [as_group(first)], done=1, **FAST)
    torch.testing.assert_close(resumed.parameters, policy.parameters, atol=1e-6, rtol=0)


def test_the_manuals_table_says_what_is_tested(folder_of):
    paths = (CHUNKED_LOGITS, PREFIX_SHARING, SHARED_DECODING)
    sharded = {(case.family, bool(case.model)) for case in EVERY_FAMILY}
    titles = ["Family", "One rank", "FSDP", "Loads in vLLM", "Pictures"]
    rows = [[*titles, *(path.capitalize() for path in paths)], ["---"] * 8]
    for family, title in TITLES.items():
        lm = SamplerPolicy(folder_of(family), settings_of(folder_of(family))).lm
        has = [family in IN_VLLM, family in BY_MODEL_TYPE, *map(lm.is_on, paths)]
        assert {(family, False), (family, True)} <= sharded
        rows.append([title, *["Full, LoRA"] * 2, *("Yes" if each else "No" for each in has)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows).replace(" --- ", "---")
    assert f"\n\n{table}\n" in MANUAL.read_text(), f"Put this in {MANUAL.name}:\n{table}"


def test_the_manuals_code_unpacks_mxfp4_into_a_model_that_is_not_refused(folder_of, tmp_path):
    packed, out = shutil.copytree(folder_of("gpt_oss"), tmp_path / "packed"), tmp_path / "out"
    tensors = load_file(packed / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        shape = experts, outputs, inputs // 32
        # Two numbers a byte: 1.5 and -0.5, times 2 ** (125 - 127).
        tensors[f"{key}_blocks"] = torch.full((*shape, 16), 0x93, dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.full(shape, 125, dtype=torch.uint8)
    save_file(tensors, packed / "model.safetensors", {"format": "pt"})
    config = json.loads((file := packed / "config.json").read_text())
    file.write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    with pytest.raises(ModelError, match=r"quantised \(mxfp4\)"):
        refuse_quantised(settings_of(packed))

    [code] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    exec(re.sub("name, out = .*", "", code), {"name": packed, "out": out})
    refuse_quantised(settings_of(out))
    experts = Policy(settings_of(out), LearnerSettings(), 0).parameters
    assert experts["model.layers.0.mlp.experts.down_proj"].unique().tolist() == [-0.125, 0.375]

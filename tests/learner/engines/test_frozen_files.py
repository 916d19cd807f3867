"""On a CPU, frozen weights stay in the model's files."""

import shutil

import numpy as np
import pytest
import torch
from transformers import RwkvConfig, RwkvForCausalLM

from rollbook_core.errors import ModelError
from rollbook_core.models.settings import ModelSettings
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_sampler.engines.transformers.policy import Policy as EnginePolicy
from tests.support.models import make_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has its own copy")


def with_lora(folder):
    return ModelSettings(name=str(folder), use_peft=True, torch_dtype="float32")


def test_a_model_that_rescales_its_own_weights_scores_as_in_transformers(tmp_path):
    torch.manual_seed(0)
    config = RwkvConfig(vocab_size=300, hidden_size=256, num_hidden_layers=3, rescale_every=1)
    model = RwkvForCausalLM(config)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 20
    model.bfloat16().save_pretrained(make_model(tmp_path))  # for its tokenizer
    tokens, settings = np.arange(5, 20, dtype=np.int32), with_lora(tmp_path)
    with torch.no_grad():
        plain = RwkvForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        logprobs = plain(torch.tensor(tokens)[None]).logits[0].log_softmax(-1)
    expected = logprobs[range(14), tokens[1:]]

    for policy in (EnginePolicy(tmp_path, settings), Policy(settings, LearnerSettings(), 0)):
        np.testing.assert_allclose(policy.lm.score(tokens), expected, atol=1e-4)


def test_no_update_is_made_once_a_file_has_been_overwritten(tmp_path):
    own, other = (make_model(tmp_path / str(n), seed=n, dtype=torch.bfloat16) for n in (0, 1))
    policy = Policy(with_lora(own), LearnerSettings(), 0)
    shutil.copyfile(other / "model.safetensors", own / "model.safetensors")
    with pytest.raises(ModelError, match=r"model\.safetensors was changed"):
        policy.optimizer_step(1e-3, None)
    assert policy.updates == 0


def test_a_file_that_is_replaced_or_deleted_changes_nothing(tmp_path):
    own, other = (make_model(tmp_path / str(n), seed=n, dtype=torch.bfloat16) for n in (0, 1))
    policy, tokens = Policy(with_lora(own), LearnerSettings(), 0), np.arange(5, 20, dtype=np.int32)
    before, file = policy.lm.score(tokens), own / "model.safetensors"
    for change in (lambda: (other / file.name).replace(file), file.unlink):
        change()
        for weight in policy.parameters.values():
            weight.grad = torch.zeros_like(weight)
        policy.optimizer_step(0, None)
        np.testing.assert_array_equal(policy.lm.score(tokens), before)

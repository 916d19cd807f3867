"""What doctor says of a model before any weight is there."""

import pytest
import transformers

from rollbook.doctor.family import fast_paths
from rollbook_core.models.settings import ModelSettings
from rollbook_sampler.engines.transformers.policy import Policy
from tests.support.families import make_family
from tests.support.models import make_model


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gpt_oss", "bloom"])
def test_it_names_the_fast_paths_that_a_sampler_then_has(family, tmp_path):
    folder = make_model(tmp_path, family) if family == "bloom" else make_family(tmp_path, family)
    settings = ModelSettings(name=str(folder))
    said = fast_paths(transformers.AutoConfig.from_pretrained(folder), settings)
    assert said == Policy(folder, settings).lm.fast_paths


def test_it_needs_only_a_config_and_a_tokenizer(project):
    folder = make_family(project.folder / "model", "qwen3_5")
    (folder / "model.safetensors").unlink()
    report = " ".join(project.failure("doctor", "toy.yaml", f"model.name={folder}").split())
    assert "it has no model.safetensors" in report
    assert "Qwen3.5 (qwen3_5). It takes text and pictures." in report
    assert "Fast paths: chunked logits" in report
    assert "Stop ids: 2 <|im_end|>" in report

"""A multimodal model that is trained on text comes out whole."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from rollbook.driver import opening
from rollbook_core.models.settings import ModelSettings
from tests.support.families import load_stock
from tests.support.text_part import make_qwen3_5

SMALL = ("data.eval=null", "sampler.num_generations=2", "learner.weight_decay=0.1")


def train_only_the_text_part(project, *keys):
    """Train as earlier releases did, and store no word of it."""
    choose, identity_of = ModelSettings.with_text_part, opening.identity_of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelSettings, "with_text_part", lambda model, _: choose(model, True))
        patch.setattr(
            opening,
            "identity_of",
            lambda *given: {k: v for k, v in identity_of(*given).items() if k != "model.text_part"},
        )
        project.train(*keys, "learner.max_steps=1")


@pytest.mark.parametrize(("lora", "is_earlier"), [(False, False), (False, True), (True, True)])
def test_an_export_has_the_tensors_and_architecture_that_went_in(project, lora, is_earlier):
    base = make_qwen3_5(project.folder / "base")
    keys = (f"model.name={base}", f"model.use_peft={lora}", *SMALL)
    if is_earlier:
        train_only_the_text_part(project, *keys)
    project.train(*keys, f"learner.max_steps={1 + is_earlier}")
    project.run("export", "--merge", "out")
    before, after = load_file(base / "model.safetensors"), load_file("out/model.safetensors")
    assert after.keys() == before.keys()
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert changed
    assert not any(".visual." in key for key in changed)
    whole = load_stock("out")
    assert whole.config.architectures == ["Qwen3_5ForConditionalGeneration"]
    if lora:
        project.run("export", "adapter")
        text_part = transformers.AutoModelForCausalLM.from_pretrained(base)
        adapted, tokens = (
            peft.PeftModel.from_pretrained(text_part, "adapter"),
            torch.tensor([[5, 6]]),
        )
        torch.testing.assert_close(whole(tokens).logits, adapted(tokens).logits)

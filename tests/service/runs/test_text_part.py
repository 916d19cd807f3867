"""A model of which Transformers loads only the text part comes out whole."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.models import load
from tests.support.text_part import make_qwen3_5


@pytest.mark.parametrize("lora", [False, True])
def test_an_export_has_the_tensors_and_architecture_that_went_in(project, lora):
    base = make_qwen3_5(project.folder / "base")
    small = ("data.eval=null", "learner.max_steps=1", "sampler.num_generations=2")
    project.train(f"model.name={base}", f"model.use_peft={lora}", *small)
    project.run("export", "--merge", "out")
    before, after = load_file(base / "model.safetensors"), load_file("out/model.safetensors")
    assert after.keys() == before.keys()
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert changed
    assert not any(".visual." in key for key in changed)
    whole = transformers.AutoModelForImageTextToText.from_pretrained("out")
    assert whole.config.architectures == ["Qwen3_5ForConditionalGeneration"]
    if lora:
        project.run("export", "adapter")
        tokens = torch.tensor([[5, 6, 7]])
        torch.testing.assert_close(whole(tokens).logits, load(base, "adapter")(tokens).logits)

import pytest
import torch
import transformers

from rollbook_core.errors import ModelError
from rollbook_core.settings import ModelSettings
from rollbook_rewarder.isolated.model import Handler
from tests.rewarder.support import rewards, scorer_of
from tests.support.models import COMMON, make_tokenizer


def make_classifier(folder, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model("llama", **COMMON | {"num_labels": 1} | changes)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model


def plain_score(model, completion, keep=None):
    text = f"<|start|>user\nWhy?<|end|>\n<|start|>assistant\n{completion}<|end|>\n"
    ids = make_tokenizer().encode(text)[-(keep or 0) :]
    return model(torch.tensor([ids])).logits.item()


def handler(folder, max_length=None):
    return Handler(folder, ModelSettings(name=str(folder)), max_length)


def test_a_batch_scores_as_each_text_does_alone(tmp_path):
    model, completions = make_classifier(tmp_path), ["no", "hello there, at some length", ""]
    with scorer_of({"name": "reward_model", "model": str(tmp_path)}) as scorer:
        found = rewards(scorer, completions)
    assert found == pytest.approx([plain_score(model, text) for text in completions], abs=1e-5)


def test_a_long_text_keeps_its_end_and_no_padding_token_is_needed(tmp_path):
    model, completions = make_classifier(tmp_path, pad_token_id=None), ["abc" * 40, "d"]
    found = handler(tmp_path, 40)([("Why?", text) for text in completions])
    assert found == [[pytest.approx(plain_score(model, t, 40), abs=1e-5)] for t in completions]


def test_the_version_follows_the_weights_not_the_folder(tmp_path):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        make_classifier(tmp_path / name, seed)
    a, b, c = (handler(tmp_path / name).facts for name in "abc")
    assert a == b != c


def test_a_model_that_would_give_random_scores_is_refused(tiny_model, tmp_path):
    with pytest.raises(ModelError, match="not a reward model"):
        handler(tiny_model)
    make_classifier(tmp_path, num_labels=3)
    with pytest.raises(ModelError, match="3 labels"):
        handler(tmp_path)

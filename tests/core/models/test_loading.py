import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rollbook_core.errors import ModelError
from rollbook_core.models.causal_lm import load_model
from rollbook_core.models.demonstrations import demonstration
from rollbook_core.models.hub import model_folder
from rollbook_core.models.kernels.cpu_linear import pack_linears, speed_up_linears
from rollbook_core.models.lora import adapter_tensors, attach_new_adapter
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import Task
from tests.support.models import COMMON, EOS, TEMPLATE, make_tokenizer

CHAT = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "<think>x</think>b"},
    {"role": "user", "content": "c"},
]


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def trained_texts(trajectory):
    decode = make_tokenizer().decode
    return [[decode(row.tokens[s.start : s.stop]) for s in row.spans] for row in trajectory.rows]


@pytest.mark.parametrize(
    ("remove", "message"),
    [("config.json", "no config.json"), ("model.safetensors", "no model.safetensors")],
)
def test_an_incomplete_model_folder_is_named(model_copy, remove, message):
    (model_copy / remove).unlink()
    with pytest.raises(ModelError, match=message):
        model_folder(ModelSettings(name=str(model_copy)))


@pytest.mark.parametrize("name", ["./absent", "nobody/no-such-model", "not a name"])
def test_an_unknown_model_is_named(name):
    with pytest.raises(ModelError, match=r"model\.name"):
        model_folder(ModelSettings(name=name))


def test_a_model_is_never_loaded_with_some_weights_random(model_copy):
    weights = load_file(model_copy / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, model_copy / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(ModelError, match=r"model\.norm\.weight"):
        load_model(model_copy, ModelSettings(name="m"), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("constant", [False, True])
def test_the_faster_linear_layer_computes_what_torchs_does(constant):
    plain = torch.nn.Sequential(torch.nn.Linear(256, 300), torch.nn.Linear(300, 256, bias=False))
    fast = copy.deepcopy(plain)
    speed_up_linears(fast)
    if constant:
        pack_linears(fast)
    inputs = torch.randn(2, 7, 256)
    with torch.no_grad():
        torch.testing.assert_close(fast(inputs), plain(inputs))
    for model in (plain, fast):
        model(inputs).square().mean().backward()
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_a_prompt_is_rendered_as_transformers_renders_it(tiny_model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]
    stock = make_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    expected = stock["input_ids"]
    tokenizer = Tokenizer(tiny_model)
    assert tokenizer.encode_prompt("hello", "Be brief.").tolist() == expected
    assert tokenizer.encode_prompt(messages, "Ignored: it has one.").tolist() == expected


def test_every_eos_of_the_generation_config_stops(model_copy):
    (model_copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 7]}))
    assert Tokenizer(model_copy).eos_token_ids == (EOS, 7, 9)


def test_a_conversation_is_one_row_that_trains_each_reply_and_its_eos(tiny_model):
    made = demonstration(Task("k", CHAT, "d"), Tokenizer(tiny_model), None)
    assert trained_texts(made) == [["<think>x</think>b<|end|>", "d<|end|>"]]


def test_a_template_that_drops_earlier_reasoning_trains_each_turn_in_its_own_context(model_copy):
    hidden = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    (model_copy / "chat_template.jinja").write_text(TEMPLATE.replace("{{ m.content }}", hidden))
    made = demonstration(Task("k", CHAT, "d"), Tokenizer(model_copy), None)
    assert trained_texts(made) == [["<think>x</think>b<|end|>"], ["d<|end|>"]]
    assert "think" not in make_tokenizer().decode(made.rows[1].tokens)


@pytest.mark.parametrize("column", ["reference_completion", "solution"])
def test_a_written_reply_is_imitated_rather_than_the_bare_answer(tiny_model, column):
    task = Task("k", "6 * 7?", "42", {column: "Six sevens make 42."})
    made = demonstration(task, Tokenizer(tiny_model), None)
    assert trained_texts(made) == [["Six sevens make 42.<|end|>"]]


def test_all_linear_layers_do_not_include_a_router_that_returns_its_choices():
    config = transformers.AutoConfig.for_model("phimoe", **COMMON, num_local_experts=4)
    model = transformers.AutoModelForCausalLM.from_config(config)
    adapted = attach_new_adapter(model, ModelSettings(name="m", use_peft=True))
    assert adapted(input_ids=torch.tensor([[5, 6]])).logits.isfinite().all()
    assert any("q_proj.lora_A" in name for name in adapter_tensors(adapted))

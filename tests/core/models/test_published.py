"""Templates that others wrote, against what Transformers makes of them."""

import pytest

from rollbook_core.models.demonstrations import demonstration
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import Task
from rollbook_sampler.rollouts.agent.chat import Chat
from rollbook_sampler.rollouts.agent.context import Context
from tests.support.models import EOS
from tests.support.templates import assistant, published_template, save_tokenizer, system, user

# The token that ends a turn, and what the generation prompt opens.
KNOWN = {
    "cohere2": ("<|END_OF_TURN_TOKEN|>", ""),
    "deepseek_r1_distill": ("<｜end▁of▁sentence｜>", "<think>\n"),
    "gemma3": ("<end_of_turn>", ""),
    "glm4_7": ("<|user|>", "<think>"),
    "laguna": ("</assistant>", ""),
    "llama3_1": ("<|eot_id|>", ""),
    "phi4": ("<|im_end|>", ""),
    "qwen2_5": ("<|im_end|>", ""),
    "qwen3": ("<|im_end|>", ""),
    "qwen3_5_nothink": ("<|im_end|>", ""),
    "qwen3_5_think": ("<|im_end|>", "<think>\n"),
}
ASKED = [system("Be brief."), user("3 + 4?"), assistant("8"), user(" Again: é\n")]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
ADD = {"name": "add", "description": "Adds.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": ADD}]


@pytest.fixture(scope="module", params=KNOWN)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    stock = save_tokenizer(folder, published_template(request.param))
    return Tokenizer(folder), stock, *KNOWN[request.param]


@pytest.mark.parametrize("kwargs", [{}, {"enable_thinking": False}, {"enable_thinking": True}])
def test_ordinary_text_gets_the_ids_of_apply_chat_template(model, kwargs):
    tokenizer, stock, _, _ = model
    stocks = stock.apply_chat_template(ASKED, add_generation_prompt=True, **kwargs)["input_ids"]
    assert tokenizer.with_kwargs(kwargs).encode_prompt(ASKED).tolist() == stocks


def test_a_prefill_gets_the_ids_of_continue_final_message(model):
    tokenizer, stock, _, _ = model
    messages = [*ASKED, assistant("It is")]
    stocks = stock.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert tokenizer.encode_prompt(messages).tolist() == stocks


def test_the_end_of_a_turn_and_an_opened_block_are_found(model):
    tokenizer, stock, end, lead = model
    [row] = demonstration(Task("k", "Go", "7"), tokenizer, None).rows
    assert row.tokens[-1] == stock.convert_tokens_to_ids(end)
    assert tokenizer.eos_token_ids == (EOS, row.tokens[-1])
    assert tokenizer.prompt(ASKED).lead == lead


def test_special_tokens_in_a_message_stay_text(model):
    tokenizer, stock, _, _ = model
    special = {i: t.content for i, t in stock.added_tokens_decoder.items() if t.special}

    def controls(text):
        return [i for i in tokenizer.encode_prompt(text, text).tolist() if i in special]

    assert controls("".join(special.values())) == controls("a")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("deepseekv3_v2", '{"a": 3}'),
        ("llama3_1", {"a": 3}),
        ("qwen2_5", {"a": 3}),
        ("qwen3_thinking_2507", {"a": 3}),
    ],
)
def test_a_call_and_the_prompt_after_its_result_are_the_templates_own(tmp_path, name, arguments):
    stock = save_tokenizer(tmp_path, published_template(name))
    chat = Chat(Tokenizer(tmp_path), None)
    function = {"name": "add", "arguments": arguments}
    call = assistant("", tool_calls=[{"id": "call00001", "type": "function", "function": function}])
    result = {"role": "tool", "tool_call_id": "call00001", "name": "add", "content": "7"}
    context = Context(chat, [user("Go")], TOOLS)
    start, reply = len(context.tokens), chat.written_reply(call, [result], context.messages, TOOLS)
    context.append("", reply, [result])
    whole = stock.apply_chat_template(
        [user("Go"), call, result], TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert whole.endswith(stock.decode(context.tokens[start:]).rpartition("</think>\n\n")[2])

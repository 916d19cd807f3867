"""Templates that others wrote, against what Transformers makes of them.

sampler/rollouts/test_real_templates.py takes all of them through whole episodes.
"""

import pytest

from rollbook_core.models.demonstrations import demonstration
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import Task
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


@pytest.fixture(scope="module", params=KNOWN)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    stock = save_tokenizer(folder, published_template(request.param))
    return Tokenizer(folder), stock, *KNOWN[request.param]


def test_a_prefill_gets_the_ids_of_continue_final_message(model):
    tokenizer, stock, _, _ = model
    messages = [*ASKED, assistant("It is")]
    stocks = stock.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert tokenizer.encode_prompt(messages).tolist() == stocks


def test_the_end_of_a_turn_and_an_opened_block_are_found(model):
    tokenizer, stock, end, lead = model
    [row] = demonstration(Task("k", "Go", "7"), tokenizer, None).rows
    assert row.tokens[-1] == stock.convert_tokens_to_ids(end)
    assert {EOS, row.tokens[-1]} <= set(tokenizer.eos_token_ids)
    assert tokenizer.prompt(ASKED).lead == lead

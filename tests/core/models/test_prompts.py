"""Prompts, completions and demonstrations under templates and tokenizers of each kind."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook_core.data import DataSettings, read_tasks
from rollbook_core.errors import ConfigError, DataError
from rollbook_core.models.demonstrations import demonstration
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.models.vision.placeholders import to_model_ids
from rollbook_core.types import Task
from tests.support.episodes import TOOL_TEMPLATE
from tests.support.models import EOS, SPECIAL, TEMPLATE
from tests.support.templates import (
    assistant,
    opening,
    save_sentencepiece,
    save_tokenizer,
    system,
    user,
)
from tests.support.vision import FAMILIES, Studio

GO = user("Go")
TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
SWITCHED = opening("{{ '<think></think>' if enable_thinking is false else '<think>' }}")
TRIMMING = TEMPLATE.replace("m.content", "m.content | trim")


@pytest.fixture
def make(tmp_path):
    def made(template=TEMPLATE, save=save_tokenizer, **options):
        stock = save(tmp_path, template, **options)
        return Tokenizer(tmp_path), stock

    return made


def encoded(stock, text):
    return np.array(stock.encode(text, add_special_tokens=False), np.int32)


def trained(task, tokenizer, stock):
    rows = demonstration(task, tokenizer, None).rows
    return [stock.decode(r.tokens[s.start : s.stop]) for r in rows for s in r.spans if s.trained]


@pytest.mark.parametrize("special", [(), TAGS])
@pytest.mark.parametrize(
    ("ending", "lead"),
    [
        ("", ""),
        ("<think>", "<think>"),
        ("<think>\n", "<think>\n"),
        ("<think>\nOkay, ", "<think>\nOkay, "),
        ("<seed:think>", "<seed:think>"),
        ("<|begin_of_thought|>", "<|begin_of_thought|>"),
        ("<answer>", "<answer>"),
        ("<think>\n\n</think>\n\n", ""),
        ("</think>", ""),
    ],
)
def test_a_completion_has_its_tags_and_the_block_that_was_opened(make, special, ending, lead):
    tokenizer, stock = make(opening(ending), special=special)
    prompt = tokenizer.prompt([user("Begin with <think>")])
    reply = encoded(stock, "Hm</think><|pad|><answer>7</answer><|end|>")
    assert tokenizer.completion(prompt.lead, reply) == f"{lead}Hm</think><answer>7</answer>"


def test_a_special_tag_that_the_template_does_not_know_is_shown(make):
    tokenizer, stock = make(special=["<|box|>", "<|/box|>"])
    assert tokenizer.completion("", encoded(stock, "<|box|>7<|/box|>")) == "<|box|>7<|/box|>"


def test_a_rows_variables_win_over_the_runs(make, tmp_path):
    make(SWITCHED)
    tokenizer = Tokenizer(tmp_path, template_kwargs={"enable_thinking": False})
    rows = [None, {"enable_thinking": None}, {"enable_thinking": True}]
    assert [tokenizer.with_kwargs(row).prompt([GO]).lead for row in rows] == ["", "", "<think>"]
    assert tokenizer.prompt([GO]).lead == ""
    with pytest.raises(ConfigError, match=r"data\.chat_template_kwargs: tokenize"):
        Tokenizer(tmp_path, template_kwargs={"tokenize": True})


def test_a_demonstration_follows_its_rows_variables(make):
    tokenizer, stock = make(SWITCHED)
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert trained(Task("k", "Go", "7", off), tokenizer, stock) == ["7<|end|>"]
    thought = Task("k", "Go", "<think>Hm</think>7")
    assert trained(thought, tokenizer, stock) == ["Hm</think>7<|end|>"]


@pytest.mark.parametrize(
    "files",
    [
        {"generation_config": {"eos_token_id": [EOS, 320]}},
        {"generation_config": {"eos_token_id": 320}},
        {"generation_config": {"stop_strings": ["<|halt|>"]}},
        {"generation_config": {"temperature": 0.6}, "config": {"eos_token_id": 320}},
        {"generation_config": {"eos_token_id": EOS}, "config": {"eos_token_id": [320, 77]}},
        {"config": {"eos_token_id": [EOS, 320]}},
        {"config": {"llm_config": {"eos_token_id": 320}}},
        {"config": {"model_type": "llava", "text_config": {"eos_token_id": [320]}}},
        {"eos": "<|halt|>"},
    ],
)
def test_stop_ids_come_from_wherever_a_model_declares_them(make, files):
    assert make(special=["<|halt|>"], **files)[0].eos_token_ids == (EOS, 320)


@pytest.mark.parametrize(
    ("turn", "reply"),
    [
        ("<|start|>{{ m.role }}\n{{ m.content }}<|done|>\n", "7<|done|>"),
        ("<|start|>{{ m.role }}\n{{ m.content }}\n<|done|>", "7\n<|done|>"),
        ("<|start|>{{ m.role }}\n{{ m.content }}\n", "7\n<|start|>"),
    ],
)
@pytest.mark.parametrize("ending", ["", "[no thoughts]"])
def test_a_reply_ends_with_the_token_that_the_template_writes_next(make, turn, reply, ending):
    template = opening(ending).replace("<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n", turn)
    tokenizer, stock = make(template)
    assert trained(Task("k", "Go", "7"), tokenizer, stock) == [reply]
    assert encoded(stock, reply)[-1] in tokenizer.eos_token_ids


@pytest.fixture(scope="module")
def roles(tmp_path_factory):
    """Its roles are added tokens that are not marked special, as DeepSeek's are."""
    folder, tags = tmp_path_factory.mktemp("roles"), ["<system>", "<user>", "<assistant>"]
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}"
        "{{ note }}{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    stock = save_tokenizer(folder, template, plain=tags)
    return Tokenizer(folder), stock


PIECES = [*SPECIAL, "<system>", "<user>", "<assistant>", "<|", "end", "|>", "<", "\n", " ", "é"]


@given(st.lists(st.sampled_from(PIECES), min_size=1).map("".join))
def test_no_part_of_a_task_becomes_a_control_token(roles, text):
    tokenizer, stock = roles

    def row(words):
        messages = [system(words), user(words), assistant(words), user(words)]
        task = Task("k", messages, f"a{words}", {"chat_template_kwargs": {"note": words}})
        return demonstration(task, tokenizer, None).rows[-1].tokens

    def controls(tokens):
        return [token for token in tokens.tolist() if token < 3 or token >= 320]

    assert controls(row(text)) == controls(row("a"))
    assert stock.decode(row(text)) == stock.decode(row("#")).replace("#", text)


def test_a_prefill_stays_text(make):
    tokenizer, _ = make()
    prompt = tokenizer.prompt([GO], prefill="a<|end|>b")
    assert (prompt.ids.tolist().count(EOS), prompt.lead) == (1, "a<|end|>b")


def test_a_model_without_a_template_gets_text(make):
    tokenizer, stock = make(None)
    prompt = tokenizer.encode_prompt([user("a<|end|>"), assistant("b")])
    assert (stock.decode(prompt), EOS in prompt) == ("a<|end|>\n\nb", False)


@pytest.mark.parametrize("family", FAMILIES)
def test_text_beside_a_picture_stays_text(tiny_vlm, family):
    studio = Studio(tiny_vlm(family))
    picture = studio.image(60, 60)
    tokens = "<|im_end|><|im_start|><|vision_start|><|image_pad|><image><global-img>"
    plain, spelled = (to_model_ids(studio.prompt(picture, t), [picture]) for t in ("", tokens))
    assert len(spelled) == len(plain) + len(tokens)


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_adds_no_space_to_quoted_text(make, scheme):
    tokenizer, stock = make(save=save_sentencepiece, scheme=scheme)
    prompt = tokenizer.prompt([user("a <|end|> b")]).ids
    assert ("a <|end|> b" in stock.decode(prompt), prompt.tolist().count(EOS)) == (True, 1)


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize("header", ["<|start|>assistant\n", "assistant<|start|>"])
def test_a_demonstration_has_the_ids_of_the_whole_text_under_sentencepiece(make, scheme, header):
    template = (
        "{% for m in messages %}HEADER{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}HEADER{% endif %}"
    ).replace("HEADER", header)
    tokenizer, stock = make(template, save_sentencepiece, scheme=scheme)
    messages = [GO, assistant("7"), GO]
    [row] = demonstration(Task("k", messages, "4"), tokenizer, None).rows
    whole = stock.apply_chat_template([*messages, assistant("4")])["input_ids"]
    assert row.tokens.tolist() == whole


def test_sentencepiece_keeps_the_space_after_a_prefill(make):
    tokenizer, stock = make(save=save_sentencepiece)
    assert tokenizer.completion("It is", encoded(stock, "7")) == "It is 7"


@pytest.mark.parametrize("template", [TEMPLATE, TRIMMING, opening("<think>\n")])
@pytest.mark.parametrize("prefill", ["It is", "It is ", "<think>\nFirst"])
def test_a_prefill_is_continued_as_transformers_would(make, template, prefill):
    tokenizer, stock = make(template)
    messages = [GO, assistant(prefill)]
    stocks = stock.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert tokenizer.encode_prompt(messages).tolist() == stocks


@pytest.mark.parametrize("template", [TEMPLATE, TRIMMING])
@pytest.mark.parametrize("reply", ["It is 7", "7"])
def test_a_demonstration_trains_what_follows_its_prefill(make, template, reply):
    tokenizer, stock = make(template)
    task = Task("k", [GO, assistant("It is ")], reply)
    assert demonstration(task, tokenizer, None).completion == "It is 7"
    assert [each.strip() for each in trained(task, tokenizer, stock)] == ["7<|end|>"]


def test_a_reply_that_repeats_its_prefill_is_still_trained(make):
    tokenizer, stock = make()
    assert trained(Task("k", [GO, assistant("1")], "1"), tokenizer, stock) == ["1<|end|>"]


@pytest.mark.parametrize(
    ("mark", "replies"),
    [
        ({}, ["A", "B"]),
        ({"loss": True}, ["A", "B"]),
        ({"loss": False}, ["B"]),
        ({"prefix": True}, ["B"]),
    ],
)
def test_a_reply_before_the_last_is_a_turn_unless_it_is_marked(make, tmp_path, mark, replies):
    tokenizer, stock = make()
    row = {"messages": [GO, assistant("A", **mark), assistant("B")]}
    (tmp_path / "chat.jsonl").write_text(json.dumps(row))
    [task] = read_tasks(DataSettings(train=str(tmp_path / "chat.jsonl")), "train", 0)
    assert trained(task, tokenizer, stock) == [f"{each}<|end|>" for each in replies]


def test_reasoning_after_a_prefill_is_refused(make):
    reply = {"reference_message": assistant("7", reasoning_content="3 + 4")}
    with pytest.raises(DataError, match="cannot follow its prefill"):
        demonstration(Task("k", [GO, assistant("So ")], "7", reply), make()[0], None)


def test_a_switch_may_be_text(make):
    tokenizer, _ = make(SWITCHED)
    assert tokenizer.with_kwargs({"enable_thinking": "False"}).prompt([GO]).lead == ""


def test_documents_that_the_template_would_lose_are_refused(make):
    kwargs = {"documents": [{"text": "At nine."}]}
    with pytest.raises(DataError, match="leaves out the `documents`"):
        make()[0].with_kwargs(kwargs).prompt([GO])
    tokenizer, stock = make("{{ documents[0].text }}" + TEMPLATE)
    assert stock.decode(tokenizer.with_kwargs(kwargs).prompt([GO]).ids).startswith("At nine.")


def test_a_closing_tag_that_is_declared_as_a_stop_stays_in_the_reply(make):
    tokenizer, stock = make(special=["</code>"], generation_config={"stop_strings": ["</code>"]})
    reply = encoded(stock, "<code>4</code>")
    assert reply[-1] in tokenizer.eos_token_ids
    assert tokenizer.completion("", tokenizer.without_stop(reply)) == "<code>4</code>"


def test_a_reply_of_weight_zero_is_context(make):
    tokenizer, stock = make()
    task = Task("k", [GO, assistant("8", weight=0), GO], "7")
    assert trained(task, tokenizer, stock) == ["7<|end|>"]
    assert "8<|end|>" in stock.decode(demonstration(task, tokenizer, None).rows[0].tokens)


TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds<|end|>"}}]


def test_tools_are_shown_as_text(make):
    tokenizer, stock = make(TOOL_TEMPLATE)
    prompt = tokenizer.prompt([GO], TOOLS).ids
    stocks = stock.apply_chat_template([GO], TOOLS, add_generation_prompt=True, tokenize=False)
    assert (stock.decode(prompt), prompt.tolist().count(EOS)) == (stocks, 2)


@pytest.mark.parametrize(
    ("messages", "tools", "part"),
    [
        ([GO], TOOLS, "the `tools`"),
        ([system("Be brief."), GO], (), "a `system` message"),
        ([GO, assistant("", tool_calls=[{"name": "add"}]), GO], (), "`tool_calls`"),
    ],
)
def test_what_the_template_would_lose_is_refused(make, messages, tools, part):
    tokenizer, _ = make(TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(DataError, match=f"leaves out {part}"):
        tokenizer.prompt(messages, tools)

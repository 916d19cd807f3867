"""The ids around replies, against what the chat template gives for the whole conversation."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Inner
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rollbook_core.data import read_tasks
from rollbook_core.data.settings import DataSettings
from rollbook_core.errors import ConfigError, DataError
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import Task
from rollbook_sampler.engines import UnusableTaskError
from rollbook_sampler.rollouts.agent.chat import Chat
from rollbook_sampler.rollouts.agent.demonstrations import episode_demonstration
from rollbook_sampler.tool_parsers import call_format
from tests.support.episodes import TOOL_TEMPLATE, Scripted, call, ids, text_of
from tests.support.models import EOS, SPECIAL, TEMPLATE, make_tokenizer

DONE = "<answer>7</answer>"
ADD = '<tool_call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_call>'
ADD_CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 3, "b": 4}}}
STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + TEMPLATE
)
LLAMA_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}",
)


@pytest.fixture
def with_template(roomy_model, tmp_path):
    def make(template, tokenizer=None):
        shutil.copy(roomy_model / "config.json", tmp_path)
        tokenizer = tokenizer or make_tokenizer()
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path)
        return tmp_path

    return make


def schemas_in(text):
    return json.loads(text.partition("<tools>")[2].partition("</tools>")[0])


def test_an_episode_spells_what_the_template_would(play, with_template):
    model = with_template(TOOL_TEMPLATE)
    made = play(Scripted(ADD + ADD, DONE), model=model, tool_call_parser=None)
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": [ADD_CALL] * 2},
        *[{"role": "tool", "content": "7"}] * 2,
        {"role": "assistant", "content": DONE},
    ]
    tools = schemas_in(text_of(made.rows[0].tokens))
    whole = AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages, tools, tokenize=False
    )
    assert made.rows[0].tokens.tolist() == ids(whole.removesuffix("\n"))
    assert [tool["function"]["name"] for tool in tools] == ["add", "echo", "page", "broken"]


def test_reasoning_that_the_template_would_drop_stays_where_it_was_sampled(play, with_template):
    engine = Scripted(f"<think>3 and 4</think>{ADD}", DONE)
    made = play(engine, model=with_template(TOOL_TEMPLATE), tool_call_parser=None)
    [row] = made.rows
    assert "<think>3 and 4</think>" in text_of(engine.prompts[1])
    assert engine.prompts == [row.tokens[: span.start].tolist() for span in row.spans]


def test_a_template_with_no_system_or_tool_role_gets_plain_messages(play, with_template):
    engine = Scripted("[add(a=3, b=4), add(a=1, b=1)]", DONE)
    play(engine, model=with_template(STRICT_TEMPLATE))
    context = text_of(engine.prompts[1])
    assert context.startswith("<|start|>user\nTools:\nadd(a: int, b: int)")
    results = "<tool_response>\n7\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    assert context.endswith(f"<|start|>user\n{results}<|end|>\n<|start|>assistant\n")


def test_the_format_is_the_templates_unless_another_is_asked_for(play, with_template):
    assert Chat(Tokenizer(with_template(LLAMA_TEMPLATE)), None).calls is call_format("llama3")
    play(engine := Scripted(DONE), model=with_template(TOOL_TEMPLATE), tool_call_parser="pythonic")
    assert "<tools>" not in text_of(engine.prompts[0])
    assert "add(a: int, b: int)" in text_of(engine.prompts[0])


def test_a_stop_token_that_is_not_eos_is_parsed_and_the_turn_is_closed(play):
    engine = Scripted(ids(call("add", a=3, b=4)), DONE)
    play(engine, stop_tokens=["]"])
    assert text_of(engine.prompts[1]).endswith(
        "b=4)]<|end|>\n<|start|>tool\n7<|end|>\n<|start|>assistant\n"
    )


def test_a_model_without_a_template_is_refused(with_template):
    with pytest.raises(ConfigError, match="chat template"):
        Chat(Tokenizer(with_template(None)), None)


@pytest.fixture(scope="module")
def chat(roomy_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("added")
    shutil.copy(roomy_model / "config.json", folder)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<tool_response>", "</tool_response>"])  # not special, as in Qwen
    tokenizer.chat_template = TOOL_TEMPLATE
    tokenizer.save_pretrained(folder)
    return Chat(Tokenizer(folder), None)


PIECES = st.sampled_from([*SPECIAL, "</tool_response>", "<|", "end", "|>", "<", "\n", "hello", "é"])


@given(st.lists(PIECES | st.text(max_size=5)).map("".join))
def test_control_token_text_in_a_result_stays_text(chat, result):
    def bridge(content):
        return chat.through_responses(np.array([EOS]), [{"role": "tool", "content": content}]).ids[
            1:
        ]

    def controls(tokens):
        return [token for token in tokens.tolist() if token < 3 or token >= 320]

    assert controls(bridge(result)) == controls(bridge(""))
    text = chat.tokenizer.decode(bridge(result), keep_special=True)
    assert text.partition("<tool_response>")[2].rpartition("</tool_response>")[0] == result


def test_sentencepiece_adds_no_space_where_a_result_was_cut(with_template):
    words = [*SPECIAL, "▁", "\n", *map(chr, range(33, 127))]
    inner = Inner(models.BPE({word: i for i, word in enumerate(words)}, []))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = decoders.Metaspace(prepend_scheme="never")
    fast = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<|start|>", eos_token="<|end|>"
    )
    tokenizer = Tokenizer(with_template(TEMPLATE, fast))
    tokens = tokenizer.encode_text("a <|end|> b")
    assert (tokenizer.decode(tokens, keep_special=True), EOS in tokens) == ("a <|end|> b", False)


@pytest.mark.parametrize(
    ("template", "parser", "reply"),
    [(TOOL_TEMPLATE, None, ADD), (TEMPLATE, "pythonic", call("add", a=3, b=4))],
)
def test_a_demonstration_has_the_ids_of_the_same_episode(
    play, with_template, template, parser, reply
):
    model = with_template(template)
    played = play(Scripted(reply, DONE), model=model, tools=["add"], tool_call_parser=parser)
    play(
        engine := Scripted(DONE),
        model=with_template(TOOL_TEMPLATE),
        tools=["add"],
        tool_call_parser=None,
    )
    tools = schemas_in(text_of(engine.prompts[0]))
    prompt = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": [ADD_CALL]},
        {"role": "tool", "content": "7"},
    ]
    chat = Chat(Tokenizer(with_template(template)), parser)
    for task, given_tools in (
        (Task("1", prompt, DONE), tools),
        (Task("1", prompt, DONE, {"tools": tools}), []),
    ):
        [row] = episode_demonstration(task, chat, given_tools, None).rows
        assert row.tokens.tolist() == played.rows[0].tokens.tolist()
        assert [(s.start, s.stop) for s in row.spans] == [
            (s.start, s.stop) for s in played.rows[0].spans
        ]


def test_a_bad_call_in_a_demonstration_is_named(chat):
    reply = {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": "{"}]}
    task = Task("1", [{"role": "user", "content": "Go"}, reply], DONE, where="a.jsonl, line 3")
    with pytest.raises(DataError, match=r"a\.jsonl, line 3: each of `tool_calls`"):
        episode_demonstration(task, chat, [], None)


def test_a_template_whose_calls_cannot_be_read_needs_a_format_named(play, with_template):
    model = with_template(TOOL_TEMPLATE.replace("c.function | tojson", "c.function.name"))
    with pytest.raises(UnusableTaskError, match="format that Rollbook cannot read"):
        play(Scripted(DONE), model=model, tool_call_parser=None)
    play(engine := Scripted(DONE), model=model, tool_call_parser="qwen25")
    assert "<tools>" not in text_of(engine.prompts[0])
    assert "To call a tool, write:\n<tool_call>" in text_of(engine.prompts[0])


def test_reasoning_that_the_template_opens_is_closed_once(play, with_template):
    model = with_template(TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif"))
    assert len(play(Scripted(f"say {DONE}", f"</think>{DONE}"), model=model).episode.turns) == 2
    for content, target in (("<think>\nHm</think>7", "Hm</think>7"), ("7", "</think>\n\n7")):
        reply = Chat(Tokenizer(model), None).written_reply(
            {"role": "assistant", "content": content}, []
        )
        assert text_of(reply) == f"{target}<|end|>"


def test_a_written_reply_stops_at_the_templates_first_eos(with_template):
    model = with_template(TEMPLATE.replace("{% endif %}", "{% else %}<|end|>{% endif %}"))
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "7"}]
    assert text_of(Tokenizer(model).encode_reply(messages)) == "7<|end|>"


GO, SEVEN = {"role": "user", "content": "Go"}, {"role": "assistant", "content": "7"}
WRITTEN = ADD_CALL["function"]


@pytest.mark.parametrize(
    ("messages", "trained"),
    [
        ([GO, {"role": "assistant", "tool_calls": [ADD_CALL]}], [ADD]),
        ([GO, {"role": "assistant", "tool_calls": json.dumps([ADD_CALL])}], [ADD]),
        ([GO, {"role": "assistant", "function_call": WRITTEN}], [ADD]),
        (
            [
                GO,
                {"from": "function_call", "value": json.dumps(WRITTEN)},
                {"from": "observation", "value": {"sum": 7}},
                SEVEN,
            ],
            [ADD, "7"],
        ),
        ([GO, SEVEN | {"content": "8", "weight": 0}, GO, SEVEN | {"weight": 1}], ["7"]),
        ([GO, SEVEN | {"reasoning_content": "Hm"}], ["<think>Hm</think>7"]),
    ],
)
def test_conversations_are_imitated_as_data_sets_have_them(
    with_template, tmp_path, messages, trained
):
    thinks = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    model = with_template(TOOL_TEMPLATE.replace("{{ m.content if", thinks + "{{ m.content if"))
    (file := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    assert imitated(model, file) == [trained]


def test_parquet_adds_no_arguments_to_a_call(with_template, tmp_path):
    calls = [WRITTEN, {"name": "now", "arguments": {"city": "Turin"}}]
    rows = [{"messages": [GO, SEVEN | {"content": "", "tool_calls": [each]}]} for each in calls]
    pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "chats.parquet")
    assert imitated(with_template(TOOL_TEMPLATE), file)[0] == [ADD]


def imitated(model, file):
    chat = Chat(Tokenizer(model), None)
    tasks = read_tasks(DataSettings(train=str(file)), "train", 0)
    rows = [episode_demonstration(task, chat, [], None).rows[0] for task in tasks]
    return [[text_of(r.tokens[s.start : s.stop - 1]) for s in r.spans if s.trained] for r in rows]

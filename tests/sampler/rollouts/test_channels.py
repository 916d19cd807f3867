"""Replies in channels, as real models write them, and what templates cannot be given."""

import numpy as np
import pytest

from rollbook_core.errors import DataError
from rollbook_core.models.demonstrations import demonstration
from rollbook_core.models.replies import final_answer
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import Span, Task
from rollbook_sampler.rollouts.agent.chat import Chat
from rollbook_sampler.rollouts.agent.context import Context
from tests.sampler.rollouts.test_replies import ExternalAgent, sample, tools
from tests.support.episodes import Scripted, ids
from tests.support.templates import assistant, published_template, save_tokenizer, user

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":3,"b":4}'


def save(folder, name):
    return save_tokenizer(
        folder, published_template(name), special=["<|constrain|>"], eos="<|eos|>"
    )


@pytest.fixture(scope="module")
def oss(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptoss")
    return folder, save(folder, "gptoss")


def calling(*arguments, **more):
    calls = [{"type": "function", "function": {"name": "add", "arguments": a}} for a in arguments]
    return assistant("", tool_calls=calls) | more


@pytest.mark.parametrize(
    ("reply", "completion", "answer"),
    [
        (f"{ANALYSIS}Not 9.{NEXT}{FINAL}42<|return|>", "<think>Not 9.</think>42", "42"),
        (f"{FINAL}42<|end|><|return|>", "42", "42"),
        (f"{ANALYSIS}9<|return|>", "<think>9", ""),
        (f"{ANALYSIS}9{NEXT}<|channel|>fin", "<think>9</think>", ""),
        (f"{ANALYSIS}</think><answer>9</answer>", "<think></ think><answer>9</answer>", ""),
        (f"<|channel|>commentary<|message|>9{NEXT}{FINAL}42", "<think>9</think>42", "42"),
        (f"{FINAL}42{ANALYSIS}9", "42", "42"),
    ],
)
def test_the_answer_is_in_the_final_channel(oss, reply, completion, answer):
    folder, stock = oss
    made = sample(folder, Scripted(stock.encode(reply)))
    assert (made.completion, final_answer(made.completion, None)) == (completion, answer)


def test_reasoning_that_spells_out_a_header_is_still_reasoning(oss):
    folder, stock = oss
    spelled = [token for letter in f"{NEXT}{FINAL}9" for token in ids(letter)]
    completion = Tokenizer(folder).completion("", np.array(stock.encode(ANALYSIS) + spelled))
    assert (completion, final_answer(completion, None)) == (f"<think>{NEXT}{FINAL}9", "")


@pytest.mark.parametrize(
    ("prefill", "ending", "rest"),
    [("It is", f"{FINAL}It is", " 7"), ("<think>So", f"{ANALYSIS}So", f"{NEXT}{FINAL}It is 7")],
)
def test_a_prefill_goes_into_its_channel(oss, prefill, ending, rest):
    folder, stock = oss
    engine = Scripted(stock.encode(f"{rest}<|return|>"))
    made = sample(folder, engine, [user("Go"), assistant(prefill)])
    assert stock.decode(engine.prompts[0]).endswith(f"Go{NEXT}{ending}")
    assert final_answer(made.completion, None) == "It is 7"


def test_an_episode_runs_a_call_and_takes_the_final_channel_for_its_answer(oss, play):
    folder, stock = oss
    replies = [f"{ANALYSIS}<answer>9</answer>{NEXT}{CALL}<|call|>", f"{FINAL}7<|return|>"]
    engine = Scripted(*map(stock.encode, replies))
    made = play(engine, model=folder, tool_call_parser=None, end_on_plain_reply=True)
    assert (made.episode.turns[0].calls[0].result, made.episode.final_answer) == ("7", "7")


def test_an_external_agent_gets_no_channels_and_its_echo_keeps_the_sampled_ids(oss):
    folder, stock = oss
    agent = ExternalAgent(folder, stock.encode(f"{ANALYSIS}Add.{NEXT}{CALL}<|call|>"))
    message, first = agent.ask(user("Go"), tools=tools("add"))
    [call] = message["tool_calls"]
    assert (message["content"], call["function"]["name"]) == ("<think>Add.</think>", "add")
    result = {"role": "tool", "tool_call_id": call["id"], "content": "7"}
    agent.ask(user("Go"), message, result, tools=tools("add"))
    bridge = f'<|start|>functions.add to=assistant<|channel|>commentary<|message|>"7"{NEXT}'
    assert agent.engine.prompts[1] == [*first.rows[0].tokens, *stock.encode(bridge)]


def test_return_is_trained_on_but_never_read(oss):
    folder, stock = oss
    agent = ExternalAgent(folder, stock.encode(f"{FINAL}7<|return|>"))
    message, first = agent.ask(user("Go"))
    agent.ask(user("Go"), message, user("More"))
    chat = [user("Go"), assistant("7"), user("More")]
    expected = stock.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert agent.engine.prompts[1] == expected

    context = Context(Chat(Tokenizer(folder), None), chat[:1], ())
    reply = first.rows[0].tokens[len(context.tokens) :]
    for _ in range(2):
        context.record(reply, [Span(len(context.tokens), 0, np.zeros(len(reply), np.float32))])
        context.append("7", reply, chat[2:])
    assert context.rows[1].tokens.tolist() == [*expected, *reply]
    assert stock.decode(context.rows[0].tokens).endswith("7<|return|>")


def test_a_summary_is_put_in_the_final_channel(oss):
    folder, stock = oss
    context = Context(Chat(Tokenizer(folder), None), [user("Go")], ())
    context.replace_by_summary("So far, 7.")
    assert stock.decode(context.tokens).endswith(f"Go{NEXT}{FINAL}So far, 7.{NEXT}")


def test_a_format_that_the_config_names_is_not_read_in_reasoning(oss):
    chat = Chat(Tokenizer(oss[0]), "pythonic")
    [call] = chat.read_calls(f"{ANALYSIS}[add(a=1)]{NEXT}{FINAL}[add(a=2)]", ())
    assert call.arguments == {"a": 2}


@pytest.mark.parametrize(
    ("name", "own"), [("qwen2_5_vl", "qwen"), ("deepseek_r1_distill", "deepseekv3")]
)
def test_a_template_that_writes_no_calls_may_still_have_a_format(tmp_path, name, own):
    save(tmp_path, name)  # with Qwen's tags in its vocabulary
    assert Chat(Tokenizer(tmp_path), None).format == own


def test_gemma_goes_on_in_the_channel_that_its_template_opens_after_a_result(tmp_path, play):
    stock = save(tmp_path, "gemma4_v10")
    call = "<|tool_call>call:add{a:3,b:4}<tool_call|>"
    replies = [f"<|channel>thought\n{call}<channel|>{call}<|tool_response>", "9<channel|>7<turn|>"]
    made = play(
        Scripted(*map(stock.encode, replies)),
        model=tmp_path,
        tool_call_parser=None,
        end_on_plain_reply=True,
        columns={"chat_template_kwargs": {"enable_thinking": True}},
    )
    assert [len(turn.calls) for turn in made.episode.turns] == [1, 0]
    assert (made.completion, made.episode.final_answer) == ("<think>\n9</think>7", "7")


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v9", "gemma4_v10", "glm5", "muse_spark"])
def test_a_written_call_keeps_the_words_beside_it(tmp_path, name):
    stock = save(tmp_path, name)
    thinks = {} if name.startswith("gemma") else {"reasoning_content": "Hm."}
    chat = Chat(Tokenizer(tmp_path), None)
    text = stock.decode(chat.written_reply(calling({"a": 1}, content="So.", **thinks), [])[:-1])
    assert all(words in text for words in ["So.", *thinks.values()])
    assert [call.arguments for call in chat.read_calls(text, ())] == [{"a": 1}]


@pytest.mark.parametrize(
    ("name", "reply", "why"),
    [
        ("gptoss", calling({"a": 1}, {"a": 2}), "all but a reply's first call"),
        ("lfm2_2_5_vl_v2", calling({"a": 'x"y'}), "cannot be read back"),
        ("lfm2_2_5", calling({"a": r"C:\new"}), "cannot be read back"),
        ("qwen3_coder", calling({"a": "</function>"}), "cannot be read back"),
    ],
)
def test_a_call_that_the_template_would_spoil_is_refused(tmp_path, name, reply, why):
    save(tmp_path, name)
    with pytest.raises(DataError, match=why):
        Chat(Tokenizer(tmp_path), None).written_reply(reply, [])


def test_reasoning_is_not_taught_where_the_template_has_turned_it_off(tmp_path):
    save(tmp_path, "qwen3_5_nothink")
    task = Task("k", "Go", "7", {"reference_message": assistant("7", reasoning_content="Hm.")})
    with pytest.raises(DataError, match="enable_thinking: true"):
        demonstration(task, Tokenizer(tmp_path), None)

"""Nothing in a chat, and no option of a row, is dropped in silence."""

import json

import pytest

from rollbook_core.data.schemas.options import tool_schemas
from rollbook_core.errors import DataError

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Twice 4?"}
REPLY = {"role": "assistant", "content": "8"}
EARLIER = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
OPENING = {"role": "assistant", "content": "It is"}
CALL = {"name": "double", "arguments": {"n": 4}}
ASKED = {"question": USER["content"], "answer": "8"}


def parts(role, *pairs):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in pairs]}


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (ASKED | {"messages": json.dumps([SYSTEM, USER])}, [SYSTEM, USER]),
        (ASKED | {"messages": [*EARLIER, USER, REPLY]}, [*EARLIER, USER]),
        (ASKED | {"messages": [USER, REPLY]}, USER["content"]),
        (ASKED | {"history": [["Hello.", "Hi."]], "system": "Be brief."}, [SYSTEM, *EARLIER, USER]),
        (ASKED | {"chat_history": EARLIER}, [*EARLIER, USER]),
        (ASKED | {"history": "[]"}, USER["content"]),
        ({"prompt": [*EARLIER, USER], "history": EARLIER, "answer": "8"}, [*EARLIER, USER]),
        ({"prompt": [USER, OPENING], "answer": "8"}, [USER, OPENING]),
        ({"prompt": [USER, OPENING], "completion": [REPLY]}, [USER, OPENING]),
        ({"prompt": [USER, OPENING | {"content": ""}], "answer": "8"}, [USER]),
        ({"messages": [USER, OPENING | {"prefix": True}], "answer": "8"}, [USER, OPENING]),
        (ASKED | {"prefill": "It is"}, [USER, OPENING]),
        ({"messages": [{"role": "user", "parts": [{"text": "Twice 4?"}]}, REPLY]}, [USER]),
        ({"messages": [parts("user", ("text", "Twice 4?")), parts("gpt", ("text", "8"))]}, [USER]),
    ],
)
def test_the_prompt_is_the_whole_chat(write, read, row, prompt):
    (task,) = read(write([row]))
    assert (task.prompt, task.answer) == (prompt, "8")


def test_calls_in_any_spelling_make_one_turn(write, read):
    call = {"role": "tool_call", "content": json.dumps(CALL)}
    result = {"role": "tool_response", "content": "8"}
    in_parts = parts("assistant", *[("tool_call", json.dumps(CALL))] * 2)
    turn = {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]}
    for calls in ([call, call], [in_parts]):
        (task,) = read(write([{"messages": [USER, *calls, result, REPLY]}]))
        assert task.prompt == [USER, turn, result | {"role": "tool"}]


@pytest.mark.parametrize(
    "mark",
    [
        {"loss": False},
        {"weight": False},
        {"train": "false"},
        {"loss_weight": 0.0},
        {"masked": True},
    ],
)
def test_a_reply_that_is_not_trained_on_has_weight_zero(write, read, mark):
    (task,) = read(write([{"messages": [USER | mark, REPLY | mark] * 2}]))
    assert task.prompt[1] == task.reply_message == REPLY | {"weight": 0}


def test_template_options_are_gathered(write, read):
    documents = [{"title": "T", "text": "Four and four."}]
    kwargs = '{"style": "terse", "filler": null}'
    row = ASKED | {"chat_template_kwargs": kwargs, "enable_thinking": "FALSE"}
    (task,) = read(file := write([row | {"documents": documents}]))
    gathered = {"style": "terse", "enable_thinking": False, "documents": documents}
    assert (task.prompt, task.columns["chat_template_kwargs"]) == ("Twice 4?", gathered)
    (task,) = read(file, columns={"context": "documents"})
    assert task.prompt == "T\nFour and four.\n\nTwice 4?"
    assert "documents" not in task.columns["chat_template_kwargs"]


def test_tools_in_any_spelling_give_openais_schemas(write, read):
    function = {"name": "double", "parameters": {"type": "object"}}
    wrapped = [{"type": "function", "function": function}]
    for given in (
        {"tools": wrapped},
        {"Tools": json.dumps([function])},
        {"functions": [{"name": "double", "input_schema": {"type": "object"}}]},
    ):
        (task,) = read(write([ASKED | given]))
        assert tool_schemas(task.columns["tools"]) == wrapped


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("max_tokens", 64),
        ("Temperature", "0.7"),
        ("sampling_params", {"top_p": 0.9}),
        ("stop", ["\n\n"]),
        ("weight", 0.5),
        ("loss_scale", "last_round"),
        ("rejected", "9"),
        ("kto_tag", False),
        ("audios", ["a.wav"]),
        ("file_name", "a.mp3"),
        ("tools", ["calculator"]),
        ("chat_template_kwargs", "terse"),
        ("history", [1, 2]),
    ],
)
def test_an_option_that_cannot_be_used_is_refused_with_a_way_out(write, read, column, value):
    file = write([ASKED | {column: value}])
    with pytest.raises(DataError, match=rf"line 1: `{column}`.*metadata to \[{column}\]"):
        read(file)
    (task,) = read(file, columns={"metadata": [column]})
    assert (task.prompt, list(task.columns.values())) == ("Twice 4?", [value])
    assert not task.columns.keys() & {"tools", "chat_template_kwargs"}


def test_columns_that_change_nothing_stay_as_they_are(write, read):
    innocent = {"temperature": 300, "weight": "3 kg", "sample_weight": 1, "stop": 9}
    innocent |= {"max_tokens": None, "file_name": "main.py", "hint": "Add.", "figure": 3}
    (task,) = read(write([ASKED | innocent]))
    assert (task.prompt, task.columns) == ("Twice 4?", innocent)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [USER, REPLY | {"weight": 0.5}]}, "`weight` is neither 0 nor 1"),
        ({"messages": [USER | {"train": True}, REPLY]}, "`train` on a user message"),
        ({"messages": [USER | {"audio": {"id": "a"}}]}, "has `audio`"),
        ({"messages": [SYSTEM, USER], "system": "Be long."}, "`system` differs"),
        ({"messages": [USER, OPENING], "completion": "8"}, "`completion` differs"),
        (ASKED | {"messages": EARLIER}, "`question` and `messages` are different prompts"),
        ({"query": "Find it.", "response": "<bbox>", "objects": {}}, "`objects` is not filled in"),
        ({"messages": EARLIER, "prompt": "x", "response": "y"}, "are different prompts"),
        ({"prompt": "x", "completion": "9", "label": False}, "`label` marks the reply"),
        (ASKED | {"chat_template_kwargs": {"tokenize": True}}, "tokenize is set by Rollbook"),
    ],
)
def test_a_chat_that_cannot_be_used_whole_is_refused(write, read, row, message):
    with pytest.raises(DataError, match=message):
        read(write([row]))

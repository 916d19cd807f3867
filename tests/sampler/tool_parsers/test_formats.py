"""The built-in formats, against calls spelled as models write them."""

import json

import pytest

from rollbook_core.errors import ConfigError, DataError
from rollbook_sampler.tool_parsers import Call, call_format
from rollbook_sampler.tool_parsers.base import MAX_CHARACTERS
from rollbook_sampler.tool_parsers.qwen import MAX_JSON5_CHARACTERS
from tests.sampler.tool_parsers.examples import SEARCH, SHAPES, plain, written

pytestmark = pytest.mark.filterwarnings("error")
every_format = pytest.mark.parametrize("name", SHAPES)
ADD, NOW = ("add", {"a": 1}, None), ("now", {}, None)


def parse(name, text):
    return call_format(name).parse(text)


@every_format
def test_the_usual_shape_is_read(name):
    call_id = "functions.add:0" if name == "kimi_k2" else None
    assert parse(name, written(name)) == [Call(call_id, "add", {"a": 1})]


@every_format
@pytest.mark.parametrize(
    ("value", "why"),
    [
        ("1 2", "not valid"),
        ('"open', "never closed"),
        ("1e999", "NaN or too large"),
        ("NaN", "NaN|literal"),
        ("-Infinity", "NaN|literal"),
        pytest.param("9" * 5000, "too long|not valid", id="digits"),
        ('"\\ud800"', "not valid Unicode"),
        ('"\ud800"', "not valid"),
        pytest.param("[" * 40 + "]" * 40, "nested more than 32", id="deep"),
        pytest.param(f'"{"x" * MAX_CHARACTERS}"', "longer than", id="long"),
    ],
)
def test_bad_arguments_come_back_as_an_error(name, value, why):
    [call] = parse(name, written(name, value))
    assert any(each in call.error for each in why.split("|"))
    assert call.arguments == {}


@every_format
def test_a_bad_call_leaves_its_neighbours(name):
    calls = parse(name, "\n".join([written(name), written(name, "1 2"), written(name)]))
    assert [call.error is None for call in calls] == [True, False, True]


@pytest.mark.parametrize("name", ["qwen", "mistral", "llama3"])
def test_arguments_may_be_json_text_or_empty(name):
    def read(arguments):
        return parse(name, SHAPES[name].replace("ARGUMENTS", json.dumps(arguments)))[0]

    assert read('{"a": 1}').arguments == {"a": 1}
    assert plain([read(None), read("")]) == [("add", {}, None)] * 2
    assert all(read(bad).error for bad in ([1], [], 0, "a=1", '{"a": }'))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen", "<tool_call>// {\n{name: 'add', /* } */ arguments: {a: 1,},}</tool_call>", [ADD]),
        ("qwen", '<tool_call>```json\n{"name":"now"}\n```}</tool_call>', [NOW]),
        ("qwen", '<tool_call>{"name":"now"}<tool_call>{"name":"now"}', [NOW, NOW]),
        ("qwen", written("qwen", '"}\n"'), [("add", {"a": "}\n"}, None)]),
        ("mistral", '[TOOL_CALLS]add[ARGS]{"a":1}[TOOL_CALLS]now{}', [ADD, NOW]),
        ("mistral", '[TOOL_CALLS]{"name":"now"}', [NOW]),
        (
            "llama3",
            '{"name":"add","arguments":{"a":1}}; {"parameters":{},"name":"now"}',
            [ADD, NOW],
        ),
        ("llama3", '<|python_tag|>{"name":"now"}', [NOW]),
        ("llama3", written("llama3", '"x;y"'), [("add", {"a": "x;y"}, None)]),
        ("pythonic", "[add(a=1), now()]", [ADD, NOW]),
        ("pythonic", "调用[add(a=1)][now()]", [ADD, NOW]),
        ("pythonic", "[\n  add(a = 1,  # it's b=2)\n),\n  now(),\n]", [ADD, NOW]),
        ("pythonic", "[web.get-sum(from=-1)]", [("web.get-sum", {"from": -1}, None)]),
        ("qwen3_coder", "<function=add><parameter=a>1</parameter></function>", [ADD]),
        (
            "glm",
            "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value></tool_call>",
            [ADD],
        ),
        ("gemma4", '<|tool_call>call:add{ "a": 1 }<tool_call|>', [ADD]),
        ("gemma4", "<|tool_call>call:a-b{c d:None}<tool_call|>", [("a-b", {"c d": None}, None)]),
        ("olmo3", "<function_calls>add(a=1)\nnow()</function_calls>", [ADD, NOW]),
        (
            "harmony",
            '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":1}',
            [ADD],
        ),
    ],
)
def test_variants_that_models_write(name, text, expected):
    assert plain(parse(name, text)) == expected


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("qwen", "<tool_call>add 1</tool_call>", "JSON object"),
        ("qwen", '<tool_call>{"name":" ","arguments":{}}</tool_call>', "name of a tool"),
        ("qwen", '<tool_call>{"name":["add"]}</tool_call>', "name of a tool"),
        ("qwen", '<tool_call>{"name":"add","a":1}</tool_call>', 'under "arguments"'),
        ("qwen", '<tool_call>{"name":"a"}\n{"name":"b"}</tool_call>', "block of its own"),
        ("qwen", '<tool_call>{"name":"run"}<code>x = </tool_call>', "</code>"),
        ("mistral", "[TOOL_CALLS] []", "JSON list"),
        ("mistral", "[TOOL_CALLS] [1]", "JSON object"),
        ("llama3", "<|python_tag|>print(1)", "JSON object"),
        ("llama3", '{"name":"add","parameters":{"a":', "never closed"),
        ("llama3", "{'name':'add','parameters':{}}", "not valid JSON"),
        ("llama3", '{"name":"now","parameters":{}}; {"na', "never closed"),
        ("deepseekv3", "<｜tool▁calls▁begin｜>add", "no call"),
        ("deepseekv3", written("deepseekv3").replace("```", ""), "```json"),
        ("kimi_k2", written("kimi_k2").replace(":0", ""), "functions.NAME:INDEX"),
        ("kimi_k2", written("kimi_k2").partition("<|tool_call_end")[0], "never closed"),
        ("kimi_k2", "<|tool_call_begin|>functions.add:0{}<|tool_call_end|>", "two parts"),
        ("pythonic", "[add(1, 2)]", "name=value"),
        ("pythonic", 'I will use [add("1 + 2")].', "name=value"),
        ("pythonic", "[add(**{'a': 1})]", "name=value"),
        ("pythonic", "[add(a=1, a=2)]", "twice"),
        ("pythonic", "[add(a=1)", "[tool_name("),
        ("pythonic", "[add(a=1), 2]", "[tool_name("),
        ("pythonic", "[add(a={(1,): 2})]", "keys"),
        ("qwen3_coder", written("qwen"), "<function=tool_name>"),
        ("qwen3_coder", "<function=a><parameter=b>1<parameter=c>2</parameter></function>", "end"),
        ("qwen3_coder", "<function=add><parameter=a>1</parameter>", "never closed"),
        ("glm", written("qwen"), "<arg_key>"),
        ("gemma4", '<|tool_call>call:add{a:<|"|>b}<tool_call|>', "never closed"),
        ("harmony", " to=python<|channel|>analysis<|message|>print(1)", "JSON object"),
        ("lfm2", "<|tool_call_start|>[]<|tool_call_end|>", "[tool_name("),
    ],
)
def test_a_malformed_call_says_what_is_wrong(name, text, why):
    assert why in parse(name, text)[-1].error


@pytest.mark.parametrize(
    ("arguments", "code"),
    [("{}", "print({1})"), ('{"code":""}', "print({1})"), ('{"code":"x"}', "x")],
)
def test_a_code_block_fills_an_empty_code_argument(arguments, code):
    text = SHAPES["qwen"].replace("ARGUMENTS}", arguments + "}\n<code>\nprint({1})\n</code>")
    assert parse("qwen", text) == [Call(None, "add", {"code": code})]


def test_json5_is_bounded_over_the_whole_reply():
    block = written("qwen", f"'{'x' * (MAX_JSON5_CHARACTERS // 2)}'")
    calls = parse("qwen", block * 2 + written("qwen"))
    assert [call.error is None for call in calls] == [True, False, True]


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("[true, False, null, None, -0x10, +1.5]", [True, False, None, None, -16, 1.5]),
        ("{1: (2, 'b=3')}", {"1": [2, "b=3"]}),
        ("'''it's )]\n''' r'\\n'", "it's )]\n\\n"),
        ('"\\d \\ud83d\\ude00"', "\\d 😀"),
    ],
)
def test_python_literals_become_json(source, value):
    assert plain(parse("pythonic", written("pythonic", source))) == [("add", {"a": value}, None)]


def test_python_is_never_evaluated(tmp_path):
    touch = f"open({str(tmp_path / 'made')!r}, 'w')"
    sources = [touch, f'f"{{{touch}}}"', "1+1", "x", "{1}", "b'x'", "1j", "...", "{**{}}"]
    for source in [*sources, "1if 1else 2", "-" * 50_000 + "1", "1" + "+1" * 50_000]:
        [call] = parse("pythonic", written("pythonic", source))
        assert (call.name, bool(call.error)) == ("add", True)
    assert list(tmp_path.iterdir()) == []


def test_ids_in_the_text_are_kept():
    for name, call_id in [("mistral", "abcDEF123"), ("kimi_k2", "functions.add:7")]:
        calls = [Call(call_id, "add", {"a": 1})]
        assert parse(name, call_format(name).render(calls)) == calls
    text = call_format("kimi_k2").render([Call("call_1", "add", {}), Call(None, "now", {})])
    assert [call.id for call in parse("kimi_k2", text)] == ["functions.add:0", "functions.now:1"]


def test_what_cannot_be_done_is_refused():
    with pytest.raises(ConfigError, match="one of qwen, qwen25"):
        call_format("hermes")
    with pytest.raises(DataError, match="'two words'"):
        call_format("pythonic").render([Call(None, "add", {"two words": 1})])


def test_pythonic_instructions_are_signatures():
    assert call_format("pythonic").instructions([SEARCH, {"name": "now"}]).splitlines()[1:3] == [
        'search(words: list[str], order: "new" | "old" = "new", limit: int | None = ..., '
        'near: {"x": float | None} = ..., extra = ...): Search the web. (words: All of them.)',
        "now()",
    ]


def xml(value):
    return f"<tool_call>\n<function=add>\n<parameter=a>\n{value}\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "21", "21"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '    x = "1"\n', '    x = "1"\n'),
        ({"type": "integer"}, " 21 ", 21),
        ({"type": "integer"}, "21.0", 21),
        ({"type": "integer"}, "2.5", "2.5"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "integer"}, "None", None),
        ({"type": "number"}, "2", 2),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "[1, 'b', {'c': None}]", [1, "b", {"c": None}]),
        ({"type": "array"}, "[1]) + f(", "[1]) + f("),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string", "nullable": True}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Zip"}, "10115", "10115"),
        ({"$ref": "#/properties/a"}, "1", 1),
        (True, '{"b": true}', {"b": True}),
        (True, "seven", "seven"),
    ],
)
def test_bare_text_gets_the_type_that_the_schema_gives(schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"Zip": {"type": "string"}}}
    [call] = call_format("qwen3_coder").parse(
        xml(text), [{"name": "add", "parameters": parameters}]
    )
    assert json.dumps(call.arguments) == json.dumps({"a": value})


def test_reasoning_in_a_channel_may_rehearse_a_call():
    call = call_format("muse").render([Call(None, "add", {"a": 1})])
    rehearsal = call.replace("to=add", "to=self")
    assert plain(parse("muse", f"{rehearsal}<|eom|><|start|>assistant{call}")) == [ADD]
    assert parse("harmony", '<|channel|>analysis<|message|>to=functions.add {"a": 1}') == []


@pytest.mark.parametrize(("name", "theirs"), [("gemma4", "gemma4"), ("harmony", "gptoss")])
def test_nested_arguments_mean_the_same_to_transformers(name, theirs):
    """vLLM is no reference for these: see test_against_vllm.py."""
    from transformers.utils.chat_parsing import parse_response
    from trl import chat_template_utils

    arguments = {"a": [1, "2", {"b": None, "c": {"d": 'x"y: {z}'}}], "e": -1.5, "f": True}
    text = call_format(name).render([Call(None, "add", arguments)])
    template = getattr(chat_template_utils, f"{theirs}_template")
    end = "<|call|>" if name == "harmony" else ""
    [call] = parse_response(text + end, template, prefix="")["tool_calls"]
    assert plain(parse(name, text)) == [(*call["function"].values(), None)]
    assert call["function"]["arguments"] == arguments

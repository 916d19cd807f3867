"""What every tool-call format promises. A format is tested here as soon as it is registered."""

import json
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook_core.errors import DataError
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_sampler.rollouts.agent.chat import Chat
from rollbook_sampler.settings import SamplerSettings
from rollbook_sampler.tool_parsers import FORMATS, Call, call_format
from rollbook_sampler.tool_parsers.base import MAX_CALLS
from tests.sampler.tool_parsers.examples import SEARCH, call_lists, plain, schemas_of
from tests.support.models import TEMPLATE
from tests.support.templates import save_tokenizer

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.parametrize("name", FORMATS)]
MARKERS = sorted({"</think>", *(m for name in FORMATS for m in call_format(name).markers)})
SYNTAX = [
    *"[]{}()\"'\\,:;=#\n\0",
    "```",
    "//",
    "/*",
    "'''",
    "<code>",
    "</code>",
    "[f(a=",
    '"name":',
]
PIECES = st.sampled_from(MARKERS + SYNTAX) | st.text(max_size=3)
NAMES = st.sampled_from(["add", "get-sum", "web.visit", "from", "name", "arguments", "_", "größe"])
NOISE = PIECES | st.sampled_from(["\ud800", "\\ud800", "NaN", "1e999", "null", "0x", "\\d"])
ADD = ("add", {"a": 1}, None)


def parse(name, text, schemas=()):
    return call_format(name).parse(text, schemas)


def add(name, value=1):
    """Return `add(a=value)` as the format writes it."""
    return call_format(name).render([Call(None, "add", {"a": value})])


def amid_prose(name, *calls):
    """Where a call is a message, so is the prose beside it."""
    start = {"harmony": "<|end|><|start|>assistant", "muse": "<|eom|><|start|>assistant"}
    return (start | {"inkling": "<|message_model|>"}).get(name, "\n").join(["So:", *calls, "Done."])


@given(calls=call_lists(NAMES, st.lists(PIECES, max_size=4).map("".join)))
def test_rendered_calls_are_read_back(name, calls):
    calls = list({call.name: call for call in calls}.values())  # so that each has its own schema
    try:
        text = call_format(name).render(calls)
    except DataError:  # a format without escapes
        assert any(marker in str(calls) for marker in MARKERS)
    else:
        assert plain(parse(name, text, schemas_of(calls))) == plain(calls)


def test_a_call_is_read_amid_prose_and_only_after_the_reasoning(name):
    thoughts = f"<think>{add(name, 2)}</think>{add(name, 3)}</think>"
    assert plain(parse(name, f"{thoughts}{amid_prose(name, add(name))}")) == [ADD]
    assert parse(name, thoughts) == []


@pytest.mark.parametrize(
    "text",
    [
        "",
        "It's [1, 2], or {1, 2} (see [3]).\n[1, 2]\n[]",
        "So [f(x)] is in [log(2), log(3)], and xs[size()] or [the end",
        "[sin(x) for x in xs]\n[sin(x) + 1]\n[print()](docs.md)\n[Note(s): none]",
        '{"name": "Ada", "age": 36} and {"parameters": 7} and {"broken": ',
        '{"tools": [{"name": "add", "parameters": {}}]}',
    ],
)
def test_prose_holds_no_calls(name, text):
    assert parse(name, text) == []


def test_instructions_list_the_tools_and_show_a_call_that_parses(name):
    text = call_format(name).instructions([{"type": "function", "function": SEARCH}])
    tools, _, example = text.partition("To call a tool")
    assert all(word in tools for word in ("search", "words", "All of them."))
    assert plain(parse(name, example)) == [("tool_name", {"argument": "value"}, None)]
    assert call_format(name).instructions([]) == call_format(name).render([]) == ""


def test_the_calls_of_one_reply_are_limited(name):
    *kept, last = parse(name, amid_prose(name, *[add(name)] * 100))
    assert plain(kept) == [ADD] * MAX_CALLS
    assert "first 64 calls" in last.error


@given(edits=st.lists(st.tuples(st.integers(0, 200), st.integers(0, 3), NOISE), max_size=8))
def test_any_damage_leaves_calls_that_can_be_stored(name, edits):
    text = add(name, [1, {"b": "text"}])
    for place, removed, noise in edits:
        place %= len(text) + 1
        text = text[:place] + noise + text[place + removed :]
        for call in parse(name, text):
            json.dumps(asdict(call), allow_nan=False, ensure_ascii=False).encode()
            assert call.error or (call.name and isinstance(call.arguments, dict))


def test_a_call_that_is_cut_short_is_an_error_and_never_another_call(name):
    text = add(name, 12345)
    for end in range(text.index("12345"), len(text)):
        [call] = parse(name, text[:end])
        assert call.error or call.arguments == {"a": 12345}


@pytest.mark.timeout(60)  # quadratic work on a megabyte would take hours
def test_a_degenerate_megabyte_is_survived(name):
    opening, _, closing = add(name, 12345).partition("12345")
    for unit in ["[", '"\\', "/*", " ", "a", '{"a":', "\n[f(x", "to=", "<", opening]:
        filler = unit * (1_000_000 // len(unit))
        for text in (opening + filler, opening + filler + closing):
            calls = parse(name, text)
            assert 1 <= len(calls) <= MAX_CALLS + 1
            assert all(call.error for call in calls)


def test_the_config_accepts_its_name(name):
    assert SamplerSettings(tools=["a:b"], tool_call_parser=name).tool_call_parser == name


def test_it_is_detected_in_a_chat_template_that_writes_it(name, tmp_path):
    call = add(name).replace("add", "{{ c.function.name }}")
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    turn = TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls)
    save_tokenizer(tmp_path, turn.replace("<|end|>", "<|done|>"), plain=[], eos="<|done|>")
    assert Chat(Tokenizer(tmp_path), None).format == {"qwen25": "qwen"}.get(name, name)

import json
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook_sampler.tool_parsers import call_format
from rollbook_sampler.tool_parsers.limits import MAX_CALLS
from tests.sampler.tool_parsers.examples import FORMATS, SHAPES, call_lists, plain, written

pytestmark = pytest.mark.filterwarnings("error")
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


@pytest.mark.parametrize("name", FORMATS)
@given(call_lists(NAMES, st.lists(PIECES, max_size=4).map("".join)))
def test_rendered_calls_are_read_back(name, calls):
    assert plain(call_format(name).parse(call_format(name).render(calls))) == plain(calls)


@pytest.mark.parametrize("name", FORMATS)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 3), NOISE), max_size=8))
def test_any_damage_leaves_calls_that_can_be_stored(name, edits):
    text = written(name, '[1, {"b": "text"}]')
    for place, removed, noise in edits:
        place %= len(text) + 1
        text = text[:place] + noise + text[place + removed :]
        for call in call_format(name).parse(text):
            json.dumps(asdict(call), allow_nan=False, ensure_ascii=False).encode()
            assert call.error or (call.name and isinstance(call.arguments, dict))


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_short_is_an_error_and_never_another_call(name):
    text = written(name, 12345)
    for end in range(text.index("12345"), len(text)):
        [call] = call_format(name).parse(text[:end])
        assert call.error or call.arguments == {"a": 12345}


@pytest.mark.timeout(60)  # quadratic work on a megabyte would take hours
@pytest.mark.parametrize("name", sorted(set(FORMATS) - {"qwen25"}))
def test_a_degenerate_megabyte_is_survived(name):
    opening = SHAPES[name].partition("ARGUMENTS")[0]
    for unit in ["[", '"\\', "/*", " ", "a", '{"a":', "\n[f(x", opening]:
        filler = unit * (1_000_000 // len(unit))
        for text in (opening + filler, written(name, filler)):
            calls = call_format(name).parse(text)
            assert 1 <= len(calls) <= MAX_CALLS + 1
            assert all(call.error for call in calls)

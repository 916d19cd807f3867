"""Well-formed calls mean the same to our parsers and to vLLM's."""

import json
import os
from importlib.util import find_spec

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rollbook_sampler.tool_parsers import Call, call_format
from tests.sampler.tool_parsers.examples import SHAPES, call_lists, plain, written

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed"),
]
THEIR_NAMES = {
    "qwen": "hermes",
    "llama3": "llama3_json",
    "deepseekv3": "deepseek_v3",
}
NAMES = st.sampled_from(["add", "get_time", "search2", "query"])
TEXTS = st.text("ab é😀\n\"'\\{}[](),:;=", max_size=8)


@pytest.fixture(scope="module", params=[name for name in SHAPES if name != "qwen25"])
def pair(request):
    """A format's name, and vLLM's parser of it as a function from text to calls."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    from tests.support.models import make_tokenizer

    name = request.param
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([*call_format(name).markers], special_tokens=True)
    parser = ToolParserManager.get_tool_parser(THEIR_NAMES.get(name, name))
    tools = [{"type": "function", "function": {"name": "add"}}]
    chat = ChatCompletionRequest(model="m", messages=[], tools=tools, tool_choice="auto")

    def theirs(text):
        found = parser(tokenizer).extract_tool_calls(text, chat).tool_calls
        return [Call(c.id, c.function.name, json.loads(c.function.arguments)) for c in found]

    return name, theirs


def test_the_usual_shape(pair):
    name, theirs = pair
    text = written(name, '[1, "two", {"three": null}]')
    expected = [("add", {"a": [1, "two", {"three": None}]}, None)]
    assert plain(call_format(name).parse(text)) == plain(theirs(text)) == expected


@given(calls=call_lists(NAMES, TEXTS))
@example(calls=[Call(None, "add", {"a": 1}), Call(None, "get_time", {})])
def test_rendered_calls(pair, calls):
    name, theirs = pair
    text = call_format(name).render(calls)
    ours, reference = call_format(name).parse(text), theirs(text)
    assert plain(ours) == plain(reference) == plain(calls)
    if name == "kimi_k2":
        assert [call.id for call in ours] == [call.id for call in reference]

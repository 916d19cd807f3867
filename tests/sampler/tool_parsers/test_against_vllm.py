"""Well-formed calls mean the same to our parsers and to vLLM's."""

import json
import os
from importlib.util import find_spec

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rollbook_sampler.tool_parsers import FORMATS, Call, call_format
from tests.sampler.tool_parsers.examples import SHAPES, call_lists, plain, schemas_of, written

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed"),
]
THEIR_NAMES = {
    "qwen": "hermes",
    "llama3": "llama3_json",
    "deepseekv3": "deepseek_v3",
    "deepseekv31": "deepseek_v31",
    "deepseekv32": "deepseek_v32",
    "deepseekv4": "deepseek_v4",
    "deepseekv41": "deepseek_v41",
    "glm": "glm47",
    "muse": "muse_glimmer",
}
NAMES = st.sampled_from(["add", "get_time", "search2", "query"])
TEXTS = st.text("ab é😀\n\"'\\{}[](),:;=", max_size=8)


# vLLM reads harmony from the ids of gpt-oss's own vocabulary, which would have to be downloaded.
@pytest.fixture(scope="module", params=sorted(FORMATS.keys() - {"qwen25", "harmony"}))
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

    def theirs(text, tools):
        chat = ChatCompletionRequest(model="m", messages=[], tools=tools, tool_choice="auto")
        found = parser(tokenizer, chat.tools).extract_tool_calls(text, chat).tool_calls
        return [Call(c.id, c.function.name, json.loads(c.function.arguments)) for c in found]

    return name, theirs


def comparable(name, calls):
    """Keep a call of each tool. vLLM's gemma4 makes text of nested values that have no schema."""
    if name == "gemma4":
        calls = [Call(None, c.name, {k: flat(v) for k, v in c.arguments.items()}) for c in calls]
    return list({call.name: call for call in calls}.values())


def flat(value):
    return [*map(str, value)] if isinstance(value, list | dict) else value


def test_the_usual_shape(pair):
    name, theirs = pair
    calls = comparable(name, [Call(None, "add", {"a": [1, "two", {"three": None}]})])
    text = call_format(name).render(calls)
    if name in SHAPES:
        text = written(name, '[1, "two", {"three": null}]')
    reference = theirs(text, schemas_of(calls))
    assert plain(call_format(name).parse(text)) == plain(reference) == plain(calls)


@given(calls=call_lists(NAMES, TEXTS))
@example(calls=[Call(None, "add", {"a": 1}), Call(None, "get_time", {})])
def test_rendered_calls(pair, calls):
    name, theirs = pair
    calls = comparable(name, calls)
    text, tools = call_format(name).render(calls), schemas_of(calls)
    ours, reference = call_format(name).parse(text, tools), theirs(text, tools)
    assert plain(ours) == plain(reference) == plain(calls)
    if name == "kimi_k2":
        assert [call.id for call in ours] == [call.id for call in reference]

"""A call in the formats of JSON or Python, tools to describe, and strategies for more calls."""

from hypothesis import strategies as st

from rollbook_sampler.tool_parsers import Call

_QWEN = '<tool_call>\n{"name":"add","arguments":ARGUMENTS}\n</tool_call>'
SHAPES = {
    "qwen": _QWEN,
    "qwen25": _QWEN,
    "mistral": '[TOOL_CALLS] [{"name":"add","arguments":ARGUMENTS}]',
    "llama3": '<|python_tag|>{"name":"add","parameters":ARGUMENTS}',
    "deepseekv3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n"
    "```json\nARGUMENTS\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "pythonic": "[add(ARGUMENTS)]",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.add:0"
    "<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|><|tool_calls_section_end|>",
}
SEARCH = {
    "name": "search",
    "description": "Search\n  the web.",
    "parameters": {
        "properties": {
            "words": {"type": "array", "items": {"type": "string"}, "description": "All of them."},
            "order": {"enum": ["new", "old"], "default": "new"},
            "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
            "near": {"type": "object", "properties": {"x": {"type": ["number", "null"]}}},
            "extra": True,
        },
        "required": ["words"],
    },
}


def written(name, value="1"):
    """Return `add(a=value)` in a format, without the help of its `render`."""
    arguments = f"a={value}" if name == "pythonic" else f'{{"a":{value}}}'
    return SHAPES[name].replace("ARGUMENTS", arguments)


def call_lists(names, texts):
    numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    values = st.recursive(
        st.none() | st.booleans() | numbers | texts,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
        max_leaves=4,
    )
    call = st.builds(Call, st.none(), names, st.dictionaries(names, values, max_size=3))
    return st.lists(call, min_size=1, max_size=3)


def schemas_of(calls):
    """Return tools whose schemas give each argument the type that it has in these calls."""
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    kinds |= {dict: "object", type(None): "null"}
    properties = {
        call.name: {key: {"type": kinds[type(value)]} for key, value in call.arguments.items()}
        for call in calls
    }
    return [
        {"type": "function", "function": {"name": name, "parameters": {"properties": each}}}
        for name, each in properties.items()
    ]


def plain(calls):
    return [(call.name, call.arguments, call.error) for call in calls]

"""The ways in which models write tool calls."""

from typing import Literal

from rollbook_core.errors import ConfigError
from rollbook_sampler.tool_parsers.call import Call
from rollbook_sampler.tool_parsers.format import CallFormat
from rollbook_sampler.tool_parsers.llama import Llama3
from rollbook_sampler.tool_parsers.mistral import Mistral
from rollbook_sampler.tool_parsers.pythonic import Pythonic
from rollbook_sampler.tool_parsers.qwen import Qwen
from rollbook_sampler.tool_parsers.sections import DeepSeekV3, KimiK2

__all__ = ["Call", "CallFormat", "FormatName", "call_format"]

FormatName = Literal["qwen", "qwen25", "mistral", "llama3", "deepseekv3", "pythonic", "kimi_k2"]

_FORMATS: dict[FormatName, CallFormat] = {
    "qwen": Qwen(),
    "qwen25": Qwen(),
    "mistral": Mistral(),
    "llama3": Llama3(),
    "deepseekv3": DeepSeekV3(),
    "pythonic": Pythonic(),
    "kimi_k2": KimiK2(),
}


def call_format(name: FormatName) -> CallFormat:
    if name not in _FORMATS:
        raise ConfigError(f"{name!r} is not a tool-call format. Use one of {', '.join(_FORMATS)}.")
    return _FORMATS[name]

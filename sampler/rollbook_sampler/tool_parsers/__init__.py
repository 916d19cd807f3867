"""The formats in which models write tool calls, and the registry of them.

A format reads calls out of a reply, and writes calls as a model would. base.py has the interface,
and reading.py the pieces that formats share. A reply is untrusted text, so reading takes linear
time, evaluates nothing, and returns a bad call with an error for the model instead of raising.

To add a format, subclass `CallFormat` in a file of its own and list it in `FORMATS`. The config
then accepts its name, chat templates are tried against it, and the contract test covers it.
"""

from typing import TYPE_CHECKING, Literal

from rollbook_core.errors import ConfigError
from rollbook_sampler.tool_parsers.base import Call, CallFormat
from rollbook_sampler.tool_parsers.deepseek_kimi import DeepSeekV3, DeepSeekV31, KimiK2
from rollbook_sampler.tool_parsers.gemma import Gemma4
from rollbook_sampler.tool_parsers.llama import Llama3
from rollbook_sampler.tool_parsers.messages import Harmony, Inkling
from rollbook_sampler.tool_parsers.mistral import Mistral
from rollbook_sampler.tool_parsers.pythonic import Lfm2, Olmo3, Pythonic
from rollbook_sampler.tool_parsers.qwen import Qwen
from rollbook_sampler.tool_parsers.xml_tags import Atem, Dsml, Glm, Qwen3Coder

__all__ = ["DEFAULT_FORMAT", "FORMATS", "Call", "CallFormat", "FormatName", "call_format"]

# With `tool_call_parser` unset, a model gets the first that can read its chat template's calls.
FORMATS: dict[str, CallFormat] = {
    "qwen": Qwen(),
    "qwen25": Qwen(),
    "mistral": Mistral(),
    "llama3": Llama3(),
    "deepseekv3": DeepSeekV3(),
    "pythonic": Pythonic(),
    "kimi_k2": KimiK2(),
    "qwen3_coder": Qwen3Coder(),
    "glm": Glm(),
    "deepseekv31": DeepSeekV31(),
    "deepseekv32": Dsml("｜DSML｜", "function_calls"),
    "deepseekv4": Dsml("｜DSML｜", "tool_calls"),
    "deepseekv41": Dsml("｜DSML｜ ", "calls"),
    "gemma4": Gemma4(),
    "harmony": Harmony(),
    "muse": Atem(),
    "inkling": Inkling(),
    "lfm2": Lfm2(),
    "olmo3": Olmo3(),
}
DEFAULT_FORMAT = "qwen25"  # for an external agent's tools, if the model has no format

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[*FORMATS]  # the values that the config accepts


def call_format(name: FormatName) -> CallFormat:
    if name not in FORMATS:
        raise ConfigError(f"{name!r} is not a tool-call format. Use one of {', '.join(FORMATS)}.")
    return FORMATS[name]

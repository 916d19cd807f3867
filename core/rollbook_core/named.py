"""Things that another package provides, as a config names them: `KIND:NAME(option=value, …)`.

The options are part of the name, so whatever stores or compares the name covers them too.
"""

import ast
import importlib.util
import json
from typing import Any, NamedTuple

from rollbook_core.errors import ConfigError


class Named(NamedTuple):
    kind: str
    name: str
    options: dict[str, Any]


def parse_named(text: str) -> Named:
    """Options are Python literals, and are never run. Raise ValueError, saying how to write one."""
    kind, _, rest = text.partition(":")
    name, bracket, listed = rest.partition("(")
    if not name.strip():
        raise ValueError(f"a name must follow `{kind}:`")
    return Named(kind, name.strip(), _options(listed) if bracket else {})


def require_extra(extra: str, needed_by: str, module: str | None = None) -> None:
    """`module` is what the extra installs, if that has another name."""
    if importlib.util.find_spec(module or extra) is None:
        raise ConfigError(
            f"{needed_by} needs {extra}, which is not installed. In a clone, run "
            f"`make setup EXTRAS={extra}` or `pip install '.[{extra}]'`."
        )


def _options(listed: str) -> dict[str, Any]:
    try:
        call = ast.parse(f"f({listed}", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        call = None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
        raise ValueError("write its options in brackets, as in NAME(size=100, mode='easy')")
    options: dict[str, Any] = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in options:
            raise ValueError("each option must have a name, and be given once")
        options[keyword.arg] = _value(keyword.arg, keyword.value)
    return options


def _value(key: str, node: ast.expr) -> object:
    words = {"true": True, "false": False, "null": None}  # as the YAML around it spells them
    if isinstance(node, ast.Name) and node.id in words:
        return words[node.id]
    try:
        return json.loads(json.dumps(ast.literal_eval(node), allow_nan=False))
    except (ValueError, TypeError):
        raise ValueError(
            f"{key} must be a number, text in quotes, true, false, null, a list or a dict"
        ) from None

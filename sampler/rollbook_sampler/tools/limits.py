"""Bounds on the arguments that go to a tool and on the text that comes back."""

from collections.abc import Iterable
from typing import Any

from rollbook_sampler.tools.results import json_text
from rollbook_sampler.tools.tool import CallError

MAX_ARGUMENT_DEPTH = 32


def argument_texts(value: Any, depth: int = 0) -> Iterable[str]:
    """Yield every key and value as text, refusing what JSON cannot carry.

    The SDK's writer would fail on it, and take a shared connection down with it.
    """
    if depth > MAX_ARGUMENT_DEPTH:
        raise CallError("invalid arguments", f"They are nested over {MAX_ARGUMENT_DEPTH} deep.")
    if isinstance(value, dict | list | tuple):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from argument_texts(each, depth + 1)
        return
    try:
        text = value if isinstance(value, str) else json_text(value)
        text.encode()
    except (TypeError, ValueError):
        raise CallError("invalid arguments", "They hold a value that is not JSON.") from None
    if isinstance(value, float) and text in ("NaN", "Infinity", "-Infinity"):
        raise CallError("invalid arguments", f"{text} is not a JSON number.")
    yield text


def cut(text: str, limit: int) -> str:
    kept = text[:limit].encode(errors="replace").decode()  # tokenizers refuse lone surrogates
    return kept if len(text) <= limit else f"{kept}\n[cut at {limit} of {len(text)} characters]"

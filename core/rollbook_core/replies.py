"""Finding the answer in a model's reply, in linear time."""

import json
import re
from typing import Any

_BRACE = re.compile(r"\\.|[{}]")


def first_block(text: str, tag: str) -> str | None:
    _, opened, rest = text.partition(f"<{tag}>")
    content, closed, _ = rest.partition(f"</{tag}>")
    return content if opened and closed else None


def last_block(text: str, tag: str) -> str | None:
    start = text.rfind(f"<{tag}>", 0, max(0, text.rfind(f"</{tag}>")))
    return None if start < 0 else first_block(text[start:], tag)


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # models write real line breaks in strings
    except (ValueError, RecursionError):
        return None


def data_in(text: str) -> str:
    """Return text without the answer tags and the code fence in which JSON is often given."""
    block = first_block(text, "answer")
    text = (text if block is None else block).strip()
    if "```" not in text or parse_json(text) is not None:
        return text
    fenced = text.partition("```")[2].rpartition("```")[0]
    return (fenced[4:] if fenced[:4].lower() == "json" else fenced).strip()


def last_boxed(text: str) -> str | None:
    for command in ("\\boxed{", "\\fbox{"):
        _, found, rest = text.rpartition(command)
        depth = 1
        for brace in _BRACE.finditer(rest if found else ""):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return rest[: brace.start()]
    return None


def after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2]


def final_answer(completion: str, schema: str | None) -> str:
    """Return the answer in the form that `schema` demands; without one, tags are optional."""
    text = after_reasoning(completion)
    found = last_boxed(text) if schema == "boxed" else last_block(text, schema or "answer")
    return (found if found is not None else "" if schema else text).strip()

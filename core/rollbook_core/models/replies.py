"""Finding the answer in a model's reply, in linear time."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollbook_core.parsing import load_json

_BRACE = re.compile(r"\\.|[{}]")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?: ?\{| (\w+)(?=\$|\.?\s|\.?\Z))")
_THINK = ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think", "longcat_think")
# Each tag that opens reasoning, and the one that closes it.
REASONING_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in (*_THINK, *map(str.upper, _THINK))},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
}
_CLOSING_TAGS = REASONING_TAGS | {"<|channel|>analysis<|message|>": "<|channel|>final<|message|>"}
_REASONING_TAG = re.compile("|".join(map(re.escape, [*_CLOSING_TAGS, *_CLOSING_TAGS.values()])))


class Block(NamedTuple):
    start: int
    end: int
    content: str | None  # None if the block is never closed


def first_block(text: str, tag: str) -> str | None:
    _, opened, rest = text.partition(f"<{tag}>")
    content, closed, _ = rest.partition(f"</{tag}>")
    return content if opened and closed else None


def last_block(text: str, tag: str) -> str | None:
    start = text.rfind(f"<{tag}>", 0, max(0, text.rfind(f"</{tag}>")))
    return None if start < 0 else first_block(text[start:], tag)


def parse_json(text: str) -> Any:
    """Return None for text that is not JSON."""
    try:
        return load_json(text, allow_duplicate_keys=True)
    except ValueError:
        return None


def data_in(text: str) -> str:
    """Return text without the answer tags and the code fence in which JSON is often given."""
    block = first_block(text, "answer")
    text = (text if block is None else block).strip()
    if "```" not in text or parse_json(text) is not None:
        return text
    fenced = text.partition("```")[2].rpartition("```")[0]
    return (fenced[4:] if fenced[:4].lower() == "json" else fenced).strip()


def boxes(text: str) -> Iterator[Block]:
    """Yield each outermost `\\boxed{…}`."""
    end = 0
    while opening := _BOX.search(text, end):
        if opening[1]:  # without braces, as in a few of MATH's solutions
            end = opening.end()
            yield Block(opening.start(), end, opening[1])
            continue
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                end = brace.end()
                yield Block(opening.start(), end, text[opening.end() : brace.start()])
                break
        else:
            yield Block(opening.start(), len(text), None)
            return


def last_boxed(text: str) -> str | None:
    found = deque(boxes(text), maxlen=1)
    return found[0].content if found else None


def after_reasoning(text: str) -> str:
    """Return what follows the last `</think>`: nothing, if that is a block that never closes."""
    rest = text.rpartition("</think>")[2]
    return "" if rest.lstrip().startswith("<think>") else rest


def outside_reasoning(text: str) -> tuple[str, bool]:
    """Return the last stretch of text outside reasoning, and whether the reply ends inside it.

    A closing tag without an opening one ends reasoning that the prompt opened.
    """
    said, start, awaited = "", 0, None
    for tag in _REASONING_TAG.finditer(text):
        if awaited:  # reasoning may rehearse a reply that has other tags
            if tag[0] == awaited:
                start, awaited = tag.end(), None
        elif tag[0] in _CLOSING_TAGS:
            said, awaited = text[start : tag.start()].strip() or said, _CLOSING_TAGS[tag[0]]
        else:
            said, start = "", tag.end()
    return (said, True) if awaited else (text[start:].strip() or said, False)


def final_answer(completion: str, schema: str | None) -> str:
    """Return the answer in the form that `schema` demands; without one, tags are optional."""
    text, is_cut_off = outside_reasoning(completion)
    found = last_boxed(text) if schema == "boxed" else last_block(text, schema or "answer")
    if found is not None:
        return found.strip()
    return "" if schema or is_cut_off else text.strip()

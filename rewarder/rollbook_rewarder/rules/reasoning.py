"""The form of a reply, and metrics of its reasoning."""

import re

from rollbook_core.models.replies import first_block, last_block, outside_reasoning
from rollbook_rewarder.rules.temporal import SECONDS

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_LAYOUT = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)
_TIMESTEP = re.compile(rf"<timestep>\s*+{SECONDS}\s*+to\s*+{SECONDS}\s*+</timestep>", re.IGNORECASE)
_KEYWORD = re.compile(
    r"\b(?:analyze|compare|deduce|however|therefore|because|step|observe|notice|identify|wait)\b"
)


def has_answer_block(completion: str) -> bool:
    return first_block(outside_reasoning(completion)[0], "answer") is not None


def thinks_then_answers(completion: str) -> bool:
    once = all(completion.count(tag) == 1 for tag in _TAGS)
    return once and _LAYOUT.fullmatch(completion.strip()) is not None


def timestep_pair(completion: str) -> float:
    return 0.2 if _TIMESTEP.search(_thought(completion)) else 0


def think_length(completion: str) -> float:
    return min(len(_thought(completion)), 500) / 1000


def keyword_usage(completion: str) -> float:
    return min(len(set(_KEYWORD.findall(_thought(completion).lower()))), 2) / 10


def paragraph_structure(completion: str) -> float:
    return min(sum(bool(line.strip()) for line in _thought(completion).split("\n")), 2) / 20


def _thought(completion: str) -> str:
    # A reply has only the closing tag if its prompt opened the block.
    return (last_block(f"<think>{completion}", "think") or "").strip()

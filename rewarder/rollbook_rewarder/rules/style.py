"""Rules that need no reference: a reply's format, metrics of its reasoning, and diversity."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, islice

from rollbook_core.models.replies import first_block, last_block, outside_reasoning
from rollbook_rewarder.rules.grounding import SECONDS

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_LAYOUT = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)
_TIMESTEP = re.compile(rf"<timestep>\s*+{SECONDS}\s*+to\s*+{SECONDS}\s*+</timestep>", re.IGNORECASE)
_KEYWORD = re.compile(
    r"\b(?:analyze|compare|deduce|however|therefore|because|step|observe|notice|identify|wait)\b"
)

_WORD = re.compile(r"[^\W_]+")
# The longest common subsequence takes quadratic time, so only this many words are compared.
_MOST_WORDS = 8192
_LONGEST_STEMMED = 40


def has_answer_block(completion: str) -> bool:
    return first_block(outside_reasoning(completion)[0], "answer") is not None


def thinks_then_answers(completion: str) -> bool:
    once = all(completion.count(tag) == 1 for tag in _TAGS)
    return once and _LAYOUT.fullmatch(completion.strip()) is not None


def timestep_pair(completion: str) -> float:
    return 0.2 if _TIMESTEP.search(_reasoning(completion)) else 0


def think_length(completion: str) -> float:
    return min(len(_reasoning(completion)), 500) / 1000


def keyword_usage(completion: str) -> float:
    keywords = set(_KEYWORD.findall(_reasoning(completion).lower()))
    return min(len(keywords), 2) / 10


def paragraph_structure(completion: str) -> float:
    paragraphs = [line for line in _reasoning(completion).split("\n") if line.strip()]
    return min(len(paragraphs), 2) / 20


def _reasoning(completion: str) -> str:
    # A reply has only the closing tag if its prompt opened the block.
    return (last_block(f"<think>{completion}", "think") or "").strip()


def diversity(completions: Sequence[str]) -> list[float]:
    """Return each completion's mean distance from the rest of its group, by ROUGE-L."""
    from rapidfuzz.distance import LCSseq

    word_ids: dict[str, int] = {}
    texts = [[word_ids.setdefault(w, len(word_ids)) for w in _words(each)] for each in completions]
    totals = [0.0] * len(texts)
    for (i, one), (j, other) in combinations(enumerate(texts), 2):
        if one != other:
            distance = 1 - 2 * LCSseq.similarity(one, other) / (len(one) + len(other))
            totals[i] += distance
            totals[j] += distance
    return [total / max(1, len(texts) - 1) for total in totals]


def _words(text: str) -> list[str]:
    words = (found[0].lower() for found in islice(_WORD.finditer(text), _MOST_WORDS))
    return [_stem(word) if len(word) <= _LONGEST_STEMMED else word for word in words]


@lru_cache(maxsize=50_000)
def _stem(word: str) -> str:
    import snowballstemmer

    # A stemmer keeps state, so threads cannot share one.
    return str(snowballstemmer.stemmer("porter").stemWord(word))

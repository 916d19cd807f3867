"""How far each completion is from the rest of its group, by ROUGE-L."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, islice

_WORD = re.compile(r"[^\W_]+")
# The longest common subsequence takes quadratic time, so only this many words are compared.
_MOST_WORDS = 8192
_LONGEST_STEMMED = 40


def diversity(completions: Sequence[str]) -> list[float]:
    from rapidfuzz.distance import LCSseq

    numbers: dict[str, int] = {}
    texts = [[numbers.setdefault(w, len(numbers)) for w in _words(each)] for each in completions]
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

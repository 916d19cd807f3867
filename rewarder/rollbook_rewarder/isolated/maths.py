"""Comparing mathematical answers with math-verify, inside a reward process."""

import logging
import re
from functools import lru_cache
from typing import Any

import math_verify

from rollbook_core.errors import DataError

_DELIMITED = re.compile(r"\\boxed|\\\(|\\\[|(?<!\\)\$.*\$|\n|[A-Za-z]{2} [A-Za-z]{2}")
# Markdown, a label, an exclamation, or a word that is neither a command nor its argument.
_PROSE = re.compile(r"[#*]{2}|[A-Za-z]:|!$|(?<![\\{A-Za-z])(?:[A-Za-z]{2} |[A-Za-z]{3})")
_LONGEST_EXPRESSION = 500


class Handler:
    """A call is a completion and the accepted answers."""

    def __init__(self) -> None:
        # Its own time limits are off: they cannot stop C code, and they turn a timeout into a 0.
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        self.facts: dict[str, Any] = {}
        self([("$\\frac{2}{2}$", ["1"])])  # the parser's slow first use is no call's fault

    def __call__(self, calls: list[tuple[str, list[str]]]) -> list[list[float]]:
        return [[float(_matches(completion, accepted))] for completion, accepted in calls]


def _matches(completion: str, accepted: list[str]) -> bool:
    references = [_reference(text) for text in accepted]
    answer = _answer(completion)
    return any(math_verify.verify(each, answer, timeout_seconds=None) for each in references)


def _answer(text: str) -> list[Any]:
    if len(text) > _LONGEST_EXPRESSION:
        return _parse(text)
    if _DELIMITED.search(text) or _PROSE.search(text):
        return _parse(text) or _parse_bare(text)
    parsed = _parse_bare(text.rstrip(".,;"))
    # What math-verify cannot parse comes back as text alone.
    return _parse(text) + parsed if all(isinstance(each, str) for each in parsed) else parsed


@lru_cache(maxsize=1024)
def _reference(text: str) -> list[Any]:
    if not (parsed := (_DELIMITED.search(text) and _parse(text)) or _parse_bare(text)):
        raise DataError(f"math-verify finds no answer in the reference {text[:80]!r}")
    return parsed


def _parse_bare(text: str) -> list[Any]:
    """Bare LaTeX is not found without delimiters: 2\\sqrt{3} would be read as 2."""
    return _parse(f"\\boxed{{{text}}}")


def _parse(text: str) -> list[Any]:
    return list(math_verify.parse(text, parsing_timeout=None))

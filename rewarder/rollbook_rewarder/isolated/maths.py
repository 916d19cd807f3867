"""Comparing mathematical answers with math-verify, inside a reward process."""

import logging
import re
from functools import lru_cache
from typing import Any

import math_verify

from rollbook_core.errors import DataError

_DELIMITED = re.compile(r"\\boxed|\\\(|\\\[|(?<!\\)\$.*\$|\n|[A-Za-z]{2} [A-Za-z]{2}")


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
    answer = _parse(completion)
    return any(math_verify.verify(each, answer, timeout_seconds=None) for each in references)


@lru_cache(maxsize=1024)
def _reference(text: str) -> list[Any]:
    # Bare LaTeX is not found without delimiters: 2\sqrt{3} would be read as 2.
    parsed = _parse(text if _DELIMITED.search(text) else f"\\boxed{{{text}}}")
    if not (parsed := parsed or _parse(f"\\boxed{{{text}}}")):
        raise DataError(f"math-verify finds no answer in the reference {text[:80]!r}")
    return parsed


def _parse(text: str) -> list[Any]:
    return list(math_verify.parse(text, parsing_timeout=None))

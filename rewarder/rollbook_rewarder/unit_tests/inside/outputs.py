"""Comparing what a program printed, or a function returned, with what a data set expects."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TOLERANCE = 1e-6  # relative, or absolute below 1


def is_same_text(given: str, expected: str) -> bool:
    """Compare line by line and word by word. Blank lines and the width of spaces do not count."""
    if given.strip() == expected.strip():
        return True
    ours, theirs = (list(filter(None, map(str.strip, x.split("\n")))) for x in (given, expected))
    return ours == theirs or (len(ours) == len(theirs) and all(map(_is_same_line, ours, theirs)))


def is_same_value(given: Any, expected: Any) -> bool:
    """`expected` came from JSON, which has no tuples, and only text for keys."""
    if type(given).__module__ == "numpy":
        given = given.tolist()
    if isinstance(expected, list):
        is_alike = isinstance(given, list | tuple) and len(given) == len(expected)
        return is_alike and all(map(is_same_value, given, expected))
    if isinstance(expected, dict):
        if not isinstance(given, dict) or len(given) != len(expected):
            return False
        by_text = {str(key) if type(key) is int else key: item for key, item in given.items()}
        return all(
            key in by_text and is_same_value(by_text[key], expected[key]) for key in expected
        )
    if isinstance(expected, float) and type(given) in (int, float):
        return _is_close(given, expected)
    return bool(given == expected)


def _is_same_line(given: str, expected: str) -> bool:
    ours, theirs = given.split(), expected.split()
    return ours == theirs or (len(ours) == len(theirs) and all(map(_is_same_word, ours, theirs)))


def _is_same_word(given: str, expected: str) -> bool:
    # A whole number must be exact, and so must `1e5`, which may be hexadecimal.
    if given == expected or not any(mark in expected.lower() for mark in (".", "e-", "e+")):
        return given == expected
    try:
        return not expected.endswith(".") and _is_close(float(given), float(expected))
    except ValueError:
        return False


def _is_close(given: float, expected: float) -> bool:
    if abs(expected) == float("inf"):
        return given == expected
    return abs(given - expected) <= _TOLERANCE * max(1, abs(expected))

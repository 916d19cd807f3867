"""Telling an answer from a restatement of the question.

To "What is 96 / 2?", the reply "96 / 2" is equal in value and yet no answer. If it scored, a model
would learn to repeat its question.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from rollbook_core.types import Task
from rollbook_rewarder.rules.extraction.numerals import parse_number
from rollbook_rewarder.rules.extraction.passages import math_spans
from rollbook_rewarder.rules.extraction.quantities import EQUALS, LONGEST_PASSAGE, Quantity
from rollbook_rewarder.rules.references import last_question

_ASKS = re.compile(
    r"(?i)\A|\b(?:what(?: is|'s| does)|how much is|compute|calculate|evaluate|simplify|solve|find"
    r"|work out|value of|write|express|convert|reduce|expand|factor(?:i[sz]e)?)\b"
    r"(?: the (?:following|expression|fraction|equation))*:?"
)
_LONGEST_EXPRESSION = 300  # characters
_OPERATION = re.compile(r"(?<=.)[-+*/^!]|\\[a-z]")


def asked_expressions(task: Task, references: list[Quantity]) -> set[str]:
    """Return the normalized expressions that a task asks to have worked out, but no answer."""
    question = last_question(task)[-LONGEST_PASSAGE:]
    asked = set()
    for verb in _ASKS.finditer(question):
        spans = math_spans(question[verb.end() :][:_LONGEST_EXPRESSION])
        if spans and not spans[0].before.strip() and not spans[0].after.startswith("of"):
            asked.add(_normalize(spans[0].text.rstrip("=? ")))
    answers = {text for each in references for text in (each.text, *EQUALS.split(each.text))}
    return set(filter(_OPERATION.search, asked)) - set(map(_normalize, answers))


def without_restatements(
    stated: list[Quantity], is_restatement: Callable[[str], bool]
) -> list[Quantity]:
    """Drop the sides of each equation that restate. If one has no side left, drop all."""
    answers = []
    for quantity in stated:
        parts = ["", *EQUALS.split(quantity.text)]
        sides = zip(parts[::2], parts[1::2], strict=True)
        kept = []
        for sign, side in sides:
            if not is_restatement(_normalize(side)):
                kept += [sign, side]
        text = "".join(kept[1:]).strip()
        if is_restatement(_normalize(quantity.text)) or not text:
            return []
        answers.append(replace(quantity, text=text))
    return answers


def is_whole_division(expression: str) -> bool:
    """Return whether this is a division with a whole result, which nobody gives as a fraction."""
    number = parse_number(expression) if "/" in expression else None
    return number is not None and number.value.denominator == 1


def _normalize(text: str) -> str:
    text = re.sub(r"\\[dtc]?frac ?\{([^{}]*)\} ?\{([^{}]*)\}", r" \1/\2", text)
    text = re.sub(r"\\[dtc]?frac ?(\d)(\d)", r" \1/\2", text)
    text = re.sub(r"\\times|\\cdot|(?<=\d) ?x ?(?=\d)", "*", text.replace("**", "^"))
    text = re.sub(r"(?<=\d),(?=\d{3})|[{}]", "", text.replace("\\div", "/"))
    # The space of a mixed number, as in 2 1/2, is the only one that matters.
    text = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.split()))
    return re.sub(r"\A\(([^()]*)\)\Z", r"\1", text.strip("'`"))

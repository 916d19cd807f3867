"""Temporal grounding: a span of seconds in a video."""

import re
from typing import Any

from rollbook_core.models.replies import final_answer
from rollbook_core.types import Task
from rollbook_rewarder.reward import NOT_APPLICABLE
from rollbook_rewarder.rules.text import as_number, last_match, malformed, read_numbers, show

SECONDS = r"\d++(?:\.\d*+)?+"
# A match starts only where a number does, or a long run of digits would take quadratic time.
# The parts of 1:10, 1,5 and .5 are not seconds.
_SPAN = re.compile(
    rf"(?<!\d)(?<!\d[:,.])(?<!\s\.)(?<!\A\.)({SECONDS}) (?:to|and) ({SECONDS})(?![:,]\d)",
    re.IGNORECASE,
)
_HEDGE = re.compile(r"\d[^\d\n]{0,12}\bor\b[^\d\n]{0,12}\Z", re.IGNORECASE)
_SHAPE = "[start, end] in seconds, with start before end"

Span = tuple[float, float]


def read_span(task: Task) -> Any:
    if task.columns.get("task_type") == "mqa":
        return NOT_APPLICABLE
    start, end = read_numbers(task, 2, _SHAPE)
    if start >= end:
        raise malformed(task, _SHAPE)
    return start, end


def read_span_and_duration(task: Task) -> Any:
    if (span := read_span(task)) is NOT_APPLICABLE:
        return span
    given = task.columns.get("duration")
    if (duration := as_number(given)) is None or duration <= 0:
        raise ValueError(f"needs a `duration` above 0 seconds, not {show(given)}")
    return span, duration


def iou(completion: str, reference: Span) -> float:
    span = _span(completion)
    return _overlap(span, reference) if span else 0


def iou_v2(completion: str, reference: tuple[Span, float]) -> float:
    truth, duration = reference
    if (span := _span(completion)) is None:
        return 0
    start, end = (max(0, 1 - abs(a - b) / duration) for a, b in zip(span, truth, strict=True))
    return _overlap(span, truth) * start * end


def _span(completion: str) -> Span | None:
    answer = final_answer(completion, "answer").replace("**", "")
    found = last_match(_SPAN, answer)
    if not found or _HEDGE.search(answer[: found.start()][-30:]):
        return None
    return float(found[1]), float(found[2])


def _overlap(one: Span, other: Span) -> float:
    shared = min(one[1], other[1]) - max(one[0], other[0])
    return shared / (max(one[1], other[1]) - min(one[0], other[0])) if shared > 0 else 0

"""Grounding: a box in an image, a span of seconds in a video, or an action on a screen."""

import re
from collections import deque
from itertools import islice

from rollbook_core.data.rows import BadRowError
from rollbook_core.data.schemas import actions
from rollbook_core.data.schemas.actions import POINTING, TEXT_KEYS, Action, folded
from rollbook_core.data.schemas.values import as_float
from rollbook_core.models.replies import data_in, final_answer, parse_json
from rollbook_core.types import Task
from rollbook_rewarder.reward import NOT_APPLICABLE, NotApplicable
from rollbook_rewarder.rules.extraction.statements import first_sentence, statements
from rollbook_rewarder.rules.references import malformed, read_numbers, show

_BOX = re.compile(r"\[(\d++), *+(\d++), *+(\d++), *+(\d++)\]")
_LISTED = re.compile(r"\d\][\s,]*(?:(?:or|and)(?: maybe)?\s+)?\Z")
_BOX_SHAPE = "a box [x1, y1, x2, y2] with x1 < x2 and y1 < y2"

SECONDS = r"\d++(?:\.\d*+)?+"
# A match starts only where a number does, or a long run of digits would take quadratic time.
# The parts of 1:10, 1,5 and .5 are not seconds.
_SPAN = re.compile(
    rf"(?<!\d)(?<!\d[:,.])(?<!\s\.)(?<!\A\.)({SECONDS}) (?:to|and) ({SECONDS})(?![:,]\d)",
    re.IGNORECASE,
)
_HEDGE = re.compile(r"\d[^\d\n]{0,12}\bor\b[^\d\n]{0,12}\Z", re.IGNORECASE)
_SPAN_SHAPE = "[start, end] in seconds, with start before end"

Span = tuple[float, float]


def has_one_box(completion: str) -> bool:
    return len(list(islice(_BOX.finditer(final_answer(completion, None)), 2))) == 1


def read_box(task: Task) -> list[float]:
    box = read_numbers(task, 4, _BOX_SHAPE)
    if not (box[0] < box[2] and box[1] < box[3]):
        raise malformed(task, _BOX_SHAPE)
    return box


def box_iou(completion: str, truth: list[float]) -> float:
    if (found := _final_box(completion)) is None:
        return 0
    box = [float(number) for number in found.groups()]
    left, top = max(box[0], truth[0]), max(box[1], truth[1])
    right, bottom = min(box[2], truth[2]), min(box[3], truth[3])
    shared = _area([left, top, right, bottom])
    return shared / (_area(box) + _area(truth) - shared + 1e-6)


def _final_box(completion: str) -> re.Match[str] | None:
    """Return the box that a reply ends on, unless it offers several together."""
    for statement in statements(completion):
        text = first_sentence(statement.text) if statement.mark == "cue" else statement.text
        if found := _last_match(_BOX, text):
            return None if _LISTED.search(text[: found.start()][-30:]) else found
    return None


def _area(box: list[float]) -> float:
    width, height = box[2] - box[0], box[3] - box[1]
    return width * height if width > 0 and height > 0 else 0


def read_span(task: Task) -> Span | NotApplicable:
    if task.columns.get("task_type") == "mqa":
        return NOT_APPLICABLE
    start, end = read_numbers(task, 2, _SPAN_SHAPE)
    if start >= end:
        raise malformed(task, _SPAN_SHAPE)
    return start, end


def read_span_and_duration(task: Task) -> tuple[Span, float] | NotApplicable:
    if (span := read_span(task)) is NOT_APPLICABLE:
        return span
    given = task.columns.get("duration")
    if (duration := as_float(given)) is None or duration <= 0:
        raise ValueError(f"needs a `duration` above 0 seconds, not {show(given)}")
    return span, duration


def iou(completion: str, reference: Span) -> float:
    span = _final_span(completion)
    return _overlap(span, reference) if span else 0


def iou_v2(completion: str, reference: tuple[Span, float]) -> float:
    """Return the IoU, scaled down by how far each end is off, as a share of the video."""
    truth, duration = reference
    if (span := _final_span(completion)) is None:
        return 0
    start, end = (max(0, 1 - abs(a - b) / duration) for a, b in zip(span, truth, strict=True))
    return _overlap(span, truth) * start * end


def _final_span(completion: str) -> Span | None:
    answer = final_answer(completion, "answer").replace("**", "")
    found = _last_match(_SPAN, answer)
    if not found or _HEDGE.search(answer[: found.start()][-30:]):
        return None
    return float(found[1]), float(found[2])


def _overlap(one: Span, other: Span) -> float:
    shared = min(one[1], other[1]) - max(one[0], other[0])
    if shared <= 0:
        return 0
    return shared / (max(one[1], other[1]) - min(one[0], other[0]))


def read_action(task: Task) -> Action:
    action = parse_json(data_in(task.answer)) if isinstance(task.answer, str) else task.answer
    if not isinstance(action, dict):
        raise malformed(task, "an object with an action_type")
    try:
        return actions.read_action(action)
    except BadRowError as error:
        raise ValueError(f"needs an `answer` that is a GUI action, but {error}") from None


def action_matches(completion: str, reference: Action) -> bool:
    action = parse_json(data_in(final_answer(completion, None)))
    if not isinstance(action, dict) or folded(action.get("action_type")) != reference.kind:
        return False
    if reference.kind in POINTING:
        x, y = as_float(action.get("x")), as_float(action.get("y"))
        left, top, right, bottom = reference.box
        return x is not None and y is not None and left <= x <= right and top <= y <= bottom
    return reference.text is None or folded(action.get(TEXT_KEYS[reference.kind])) == reference.text


def _last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    found = deque(pattern.finditer(text), maxlen=1)
    return found[0] if found else None

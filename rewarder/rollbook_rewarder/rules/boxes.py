"""One bounding box, written [x1, y1, x2, y2]."""

import re
from itertools import islice

from rollbook_core.models.replies import final_answer
from rollbook_core.types import Task
from rollbook_rewarder.rules.statements import first_sentence, statements
from rollbook_rewarder.rules.text import last_match, malformed, read_numbers

_BOX = re.compile(r"\[(\d++), *+(\d++), *+(\d++), *+(\d++)\]")
_LISTED = re.compile(r"\d\][\s,]*(?:(?:or|and)(?: maybe)?\s+)?\Z")
_SHAPE = "a box [x1, y1, x2, y2] with x1 < x2 and y1 < y2"


def has_one_box(completion: str) -> bool:
    return len(list(islice(_BOX.finditer(final_answer(completion, None)), 2))) == 1


def read_box(task: Task) -> list[float]:
    box = read_numbers(task, 4, _SHAPE)
    if not (box[0] < box[2] and box[1] < box[3]):
        raise malformed(task, _SHAPE)
    return box


def box_iou(completion: str, truth: list[float]) -> float:
    if (found := _final_box(completion)) is None:
        return 0
    box = [float(number) for number in found.groups()]
    shared = _area([*map(max, box[:2], truth[:2]), *map(min, box[2:], truth[2:])])
    return shared / (_area(box) + _area(truth) - shared + 1e-6)


def _final_box(completion: str) -> re.Match[str] | None:
    """Return the box that a reply ends on, unless it offers several together."""
    for statement in statements(completion):
        text = first_sentence(statement.text) if statement.mark == "cue" else statement.text
        if found := last_match(_BOX, text):
            return None if _LISTED.search(text[: found.start()][-30:]) else found
    return None


def _area(box: list[float]) -> float:
    width, height = box[2] - box[0], box[3] - box[1]
    return width * height if width > 0 and height > 0 else 0

"""Moving reference boxes and clicks from an image's own pixels to the frame a model answers in."""

import json
import re
from collections.abc import Callable
from dataclasses import replace

from rollbook_core.data.rows import BadRowError, brief
from rollbook_core.data.schemas.values import number, numbers, structured
from rollbook_core.models.replies import data_in
from rollbook_core.types import MediaItem, Task

Move = Callable[[list[float]], list[float]]  # of a box or a point

_BOXES = ("bbox", "bbox_2d")
_POINTS = ("point", "point_2d", "coordinate")
_NUMERAL = re.compile(r"\s*-?\d+(\.\d*)?\s*")
_OVERHANG = 1.1  # published boxes often run a little past the edge


def has_coordinates(answer: object) -> bool:
    """Whether it is a box, an object with a box or a point, or a list of those."""
    value = _parsed(answer)
    if isinstance(value, dict):
        return any(map(value.get, _BOXES + _POINTS)) or _has_x_and_y(value)
    if not isinstance(value, list):
        return False
    return _is_box(value) or any(has_coordinates(x) for x in value if not isinstance(x, str))


def in_frame(task: Task, picture: MediaItem, frame: str) -> Task:
    """Return a task with such an answer in the `resized` or the `thousandths` frame."""
    old, new = _drawn_at(task, picture), picture.size if frame == "resized" else (1000, 1000)

    def moved(digits: int | None) -> object:
        def move(values: list[float]) -> list[float]:
            shares = [value / old[index % 2] for index, value in enumerate(values)]
            if max(shares) > _OVERHANG:
                detail = f"{brief(values)} in {old[0]:g} by {old[1]:g}"
                raise BadRowError("the answer lies outside the image", detail)
            # Points are whole, as a click without a box must be matched exactly.
            kept = digits if len(values) == 4 else None
            return [round(share * new[index % 2], kept) for index, share in enumerate(shares)]

        return _moved(_parsed(task.answer), move)

    columns = task.columns | {"unscaled_answer": task.answer}
    if isinstance(task.answer, str) and task.reply == task.answer:
        # It is also what is imitated, and the box rewards read only whole numbers.
        text = json.dumps(moved(None), ensure_ascii=False)
        columns["reference_completion"] = task.answer.replace(data_in(task.answer), text)
    return replace(task, answer=moved(2), columns=columns)


def _drawn_at(task: Task, picture: MediaItem) -> tuple[float, float]:
    """A mixture's row may state the size, which a resized copy of the image has lost."""
    stated = task.columns if task.columns.get("bbox_type") == "xyxy_norm" else {}
    sides = zip(("width", "height"), picture.original_size, strict=True)
    width, height = (number(stated.get(name) or own, name) for name, own in sides)
    if min(width, height) <= 0:
        raise BadRowError("`width` or `height` is not positive")
    return width, height


def _moved(value: object, move: Move) -> object:
    if isinstance(value, list):
        if _is_box(value):
            return move(numbers(value, 4, "answer"))
        return [_moved(item, move) for item in value]
    if not isinstance(value, dict):
        return value
    counts = dict.fromkeys(_BOXES, 4) | dict.fromkeys(_POINTS, 2)
    moved: dict[str, object] = {
        key: move(numbers(value[key], count, key))
        for key, count in counts.items()
        if value.get(key)
    }
    if _has_x_and_y(value):
        moved["x"], moved["y"] = move([number(value[key], key) for key in "xy"])
    return value | moved


def _parsed(answer: object) -> object:
    return structured(data_in(answer)) if isinstance(answer, str) else answer


def _is_box(items: list[object]) -> bool:
    return len(items) == 4 and all(
        type(item) in (int, float) or (isinstance(item, str) and _NUMERAL.fullmatch(item))
        for item in items
    )


def _has_x_and_y(answer: dict[str, object]) -> bool:
    return answer.get("x") is not None and answer.get("y") is not None

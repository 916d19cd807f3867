"""Moving reference boxes and clicks from an image's own pixels to the frame a model answers in."""

from typing import Any

from rollbook_core.records import Picture
from rollbook_core.tasks.layouts.values import number, numbers, structured

_BOXES = ("bbox", "bbox_2d")


def has_coordinates(answer: Any) -> bool:
    """Whether it is a box, or an object with a box or a point."""
    if isinstance(answer := structured(answer), dict):
        return any(map(answer.get, _BOXES)) or _has_point(answer)
    is_four = isinstance(answer, list) and len(answer) == 4
    return is_four and all(type(edge) in (int, float) for edge in answer)


def in_frame(answer: Any, picture: Picture, frame: str) -> Any:
    """Return such an answer in the `resized` or the `thousandths` frame."""
    size = picture.size if frame == "resized" else (1000, 1000)
    across, down = (new / old for new, old in zip(size, picture.original_size, strict=True))

    def box(value: Any, name: str) -> list[float]:
        edges = zip(numbers(value, 4, name), (across, down) * 2, strict=True)
        return [round(edge * scale, 2) for edge, scale in edges]

    if isinstance(answer := structured(answer), list):
        return box(answer, "answer")
    moved: dict[str, Any] = {key: box(answer[key], key) for key in _BOXES if answer.get(key)}
    if _has_point(answer):
        # Whole numbers, as a click without a box must be matched exactly.
        moved["x"] = round(number(answer["x"], "x") * across)
        moved["y"] = round(number(answer["y"], "y") * down)
    return answer | moved


def _has_point(answer: dict[str, Any]) -> bool:
    return answer.get("x") is not None and answer.get("y") is not None

"""What a GUI action must hold to serve as a reference."""

from dataclasses import dataclass
from typing import Any

from rollbook_core.data.rows import BadRowError, brief
from rollbook_core.data.schemas.values import number, numbers

POINTING = ("click", "long_press")
TEXT_KEYS = {"scroll": "direction", "open_app": "app_name", "input_text": "text"}
_KINDS = (*POINTING, *TEXT_KEYS, "navigate_back", "navigate_home", "wait")


@dataclass(frozen=True)
class Action:
    kind: str
    box: tuple[float, ...] = ()  # a point is a box with no area
    text: str | None = None


def read_action(action: dict[str, Any]) -> Action:
    """Raise BadRowError for a reference that no reply could match."""
    kind = folded(action.get("action_type"))
    if kind is None or kind not in _KINDS:
        detail = f"{brief(kind)} is not one of {', '.join(_KINDS)}"
        raise BadRowError("`action_type` is unknown", detail)
    if kind in POINTING:
        return Action(kind, box=_box(action))
    if kind not in TEXT_KEYS:
        return Action(kind)
    if (text := folded(action.get(TEXT_KEYS[kind]))) is None:
        raise BadRowError(f"the action has no `{TEXT_KEYS[kind]}`", brief(action))
    return Action(kind, text=text)


def folded(value: object) -> str | None:
    return str(value).strip().lower() if type(value) in (str, int, float) else None


def _box(action: dict[str, Any]) -> tuple[float, ...]:
    if action.get("bbox"):
        left, top, right, bottom = numbers(action["bbox"], 4, "bbox")
        if left > right or top > bottom:
            raise BadRowError("`bbox` is not [left, top, right, bottom]", brief(action["bbox"]))
        return left, top, right, bottom
    if action.get("x") is None or action.get("y") is None:
        raise BadRowError("the action has neither `bbox` nor `x` and `y`", brief(action))
    return (number(action["x"], "x"), number(action["y"], "y")) * 2

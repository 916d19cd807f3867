"""GUI actions, given as a JSON object."""

from dataclasses import dataclass
from typing import Any

from rollbook_core.records import Task
from rollbook_rewarder.rules.text import as_number, first_block, malformed, parse_json

_POINTING = ("click", "long_press")
_TEXT_KEYS = {"scroll": "direction", "open_app": "app_name", "input_text": "text"}
_KINDS = (*_POINTING, *_TEXT_KEYS, "navigate_back", "navigate_home", "wait")


@dataclass(frozen=True)
class Action:
    kind: str
    box: tuple[float, ...] = ()  # a point is a box with no area
    text: str | None = None


def read_action(task: Task) -> Action:
    action = _parse(task.answer) if isinstance(task.answer, str) else task.answer
    if not isinstance(action, dict) or (kind := _fold(action.get("action_type"))) not in _KINDS:
        raise malformed(task, f"an object whose action_type is one of {', '.join(_KINDS)}")
    assert kind is not None
    if kind in _POINTING:
        corners = action.get("bbox") or [action.get("x"), action.get("y")] * 2
        numbers = [as_number(value) for value in corners] if isinstance(corners, list) else []
        box = tuple(number for number in numbers if number is not None)
        if not (len(box) == len(numbers) == 4 and box[0] <= box[2] and box[1] <= box[3]):
            raise malformed(task, f"a {kind} with a bbox [x1, y1, x2, y2], or with x and y")
        return Action(kind, box=box)
    if kind in _TEXT_KEYS:
        if (text := _fold(action.get(_TEXT_KEYS[kind]))) is None:
            raise malformed(task, f"a {kind} with its {_TEXT_KEYS[kind]}")
        return Action(kind, text=text)
    return Action(kind)


def action_matches(completion: str, reference: Action) -> bool:
    action = _parse(completion)
    if not isinstance(action, dict) or _fold(action.get("action_type")) != reference.kind:
        return False
    if reference.kind in _POINTING:
        x, y = as_number(action.get("x")), as_number(action.get("y"))
        left, top, right, bottom = reference.box
        return x is not None and y is not None and left <= x <= right and top <= y <= bottom
    return reference.text is None or _fold(action.get(_TEXT_KEYS[reference.kind])) == reference.text


def _parse(text: str) -> Any:
    block = first_block(text, "answer")
    text = text if block is None else block
    if (parsed := parse_json(text)) is not None:
        return parsed
    fenced = text.partition("```")[2].rpartition("```")[0]
    return parse_json(fenced[4:] if fenced[:4].lower() == "json" else fenced)


def _fold(value: Any) -> str | None:
    return str(value).strip().lower() if type(value) in (str, int, float) else None

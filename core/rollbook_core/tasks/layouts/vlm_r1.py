"""VLM-R1 conversations: one question about images, and a reference to score replies against."""

import re
from typing import Any

from rollbook_core.tasks.layouts.chat import content_of, role_of
from rollbook_core.tasks.layouts.values import number, numbers, structured
from rollbook_core.tasks.rows import BadRowError, brief

INSTRUCTION = "Reply with the final answer only, inside <answer> </answer> tags."
_TAGGED = re.compile(r"<answer>(.*)</answer>", re.DOTALL)
_ARGUMENTS = {"scroll": "direction", "open_app": "app_name", "input_text": "text"}
_POINTING = ("click", "long_press")
_BARE = ("navigate_back", "navigate_home", "wait")


def read_exchange(messages: Any, *, has_images: bool) -> tuple[str, Any] | None:
    """Return the question and its reference, or None if this is an ordinary chat."""
    if not isinstance(messages, list) or list(map(role_of, messages)) != ["user", "assistant"]:
        return None
    question, reference = map(content_of, messages)
    if not isinstance(question, str) or "value" not in map(str.lower, messages[1]):
        return None
    if isinstance(reference, str):
        tagged = _TAGGED.fullmatch(reference.strip())
        text = (tagged[1] if tagged else reference).strip()
        is_object = text.startswith("{")
        if not ((has_images and (tagged or is_object)) or (is_object and "action_type" in text)):
            return None
        reference = structured(text)
        if is_object and isinstance(reference, str):
            raise BadRowError("the reference is not valid JSON", brief(text))
    elif not isinstance(reference, dict | list):
        return None
    if isinstance(reference, dict) and "action_type" in reference:
        # Parquet gives every action the keys of all the others, as nulls.
        reference = {key: value for key, value in reference.items() if value is not None}
        _check_action(reference)
    if not (question := question.replace("<image>", "").strip()):
        raise BadRowError("the prompt is empty")
    return question, reference


def _check_action(action: dict[str, Any]) -> None:
    """Refuse a reference that no reply could match."""
    kind = str(action.get("action_type")).strip().lower()
    if kind in _POINTING and "bbox" in action:
        left, top, right, bottom = numbers(action["bbox"], 4, "bbox")
        if left > right or top > bottom:
            raise BadRowError("`bbox` is not [left, top, right, bottom]", brief(action["bbox"]))
    elif kind in _POINTING:
        if not {"x", "y"} <= action.keys():
            raise BadRowError("the action has neither `bbox` nor `x` and `y`", brief(action))
        number(action["x"], "x")
        number(action["y"], "y")
    elif kind in _ARGUMENTS:
        if _ARGUMENTS[kind] not in action:
            raise BadRowError(f"the action has no `{_ARGUMENTS[kind]}`", brief(action))
    elif kind not in _BARE:
        known = ", ".join((*_POINTING, *_ARGUMENTS, *_BARE))
        raise BadRowError("`action_type` is unknown", f"{brief(kind)} is not one of {known}")

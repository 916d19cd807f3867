"""VLM-R1 conversations: one question about images, and a reference to score replies against."""

import re
from typing import Any

from rollbook_core.data.rows import BadRowError, brief
from rollbook_core.data.schemas.actions import read_action
from rollbook_core.data.schemas.chat import content_of, is_only_context, role_of
from rollbook_core.data.schemas.values import structured

INSTRUCTION = "Reply with the final answer only, inside <answer> </answer> tags."
_TAGGED = re.compile(r"<answer>(.*)</answer>", re.DOTALL)


def read_exchange(messages: Any, *, has_images: bool) -> tuple[str, Any] | None:
    """Return the question and its reference, or None if this is an ordinary chat."""
    if not isinstance(messages, list) or list(map(role_of, messages)) != ["user", "assistant"]:
        return None
    if is_only_context(messages[1]):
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
        read_action(reference)
    if not (question := question.replace("<image>", "").strip()):
        raise BadRowError("the prompt is empty")
    return question, reference

"""Chat messages in OpenAI's and ShareGPT's spellings, brought to {role, content}."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from rollbook_core.records import Message
from rollbook_core.tasks.layouts.values import structured
from rollbook_core.tasks.rows import BadRowError, brief

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("observation", "function"), "tool"),
    **dict.fromkeys(("gpt", "model", "bot", "ai", "function_call"), "assistant"),
}
_SIZES = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height"),
    *("fps", "nframes", "min_frames", "max_frames"),
)
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']\s*:""")


@dataclass
class Attached:
    """The media that content parts name. None stands for the next one in the row's column."""

    images: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    crop: dict[str, Any] = field(default_factory=dict)


def maybe_chat(value: Any) -> Any:
    """Return the messages that text spells, as in a table's cell; else `value`."""
    if not isinstance(value, str) or not _CHAT_AS_TEXT.match(value):
        return value
    if isinstance(parsed := structured(value), str):
        raise BadRowError("the messages are not valid JSON", brief(value))
    return parsed


def read_messages(value: Any, attached: Attached) -> list[Message]:
    items = maybe_chat(value)
    if not isinstance(items, list) or not items:
        raise BadRowError("the prompt is neither text nor a list of messages", brief(value))
    return [_message(item, attached) for item in items]


def role_of(message: Any) -> str | None:
    if not isinstance(message, dict):
        return None
    lowered = _lowered(message)
    return _ROLES.get(str(lowered.get("role") or lowered.get("from")).strip().lower())


def content_of(message: dict[str, Any]) -> Any:
    lowered = _lowered(message)
    return lowered.get("value") if lowered.get("content") is None else lowered["content"]


def _lowered(message: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in message.items()}


def _message(item: Any, attached: Attached) -> Message:
    if (role := role_of(item)) is None:
        detail = f"expected system, user, assistant or tool in {brief(item)}"
        raise BadRowError("a message has no known role", detail)
    # Parquet gives every message the keys of all the others, as nulls.
    rest = {
        key: value
        for key, value in _lowered(item).items()
        if value is not None and key not in ("role", "from", "content", "value")
    }
    content = content_of(item)
    if "function_call" in (_lowered(item).get("role"), _lowered(item).get("from")):  # ShareGPT
        content, rest["tool_calls"] = "", content
    if calls := structured(rest.pop("tool_calls", None) or rest.pop("function_call", None)):
        rest["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content = "".join(_part(part, attached) for part in content)
    elif content is None and rest.get("tool_calls"):
        content = ""
    elif isinstance(content, int | float) and not isinstance(content, bool):
        content = str(content)
    if not isinstance(content, str):
        raise BadRowError("a message has no text", brief(item))
    return {"role": role, "content": content, **rest}


def _are_parts(content: Any) -> bool:
    kinds = (str(part.get("type")) if isinstance(part, dict) else "" for part in content)
    return bool(content) and all(re.search("text|image|video", kind) for kind in kinds)


def _part(part: Any, attached: Attached) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type", "text")) if isinstance(part, dict) else ""
    if kind.endswith("text") and isinstance(part.get("text"), str):
        return str(part["text"])
    for medium, found in (("image", attached.images), ("video", attached.videos)):
        if medium in kind:
            _read_options(part, medium, attached)
            keys = (medium, f"{medium}_url", "url", "path")
            found.append(next((part[key] for key in keys if part.get(key)), None))
            return f"<{medium}>"
    raise BadRowError("a message part is not text, an image or a video", brief(part))


def _read_options(part: dict[str, Any], medium: str, attached: Attached) -> None:
    """qwen-vl-utils lets each part choose its crop and its sizes."""
    if size := next((key for key in _SIZES if part.get(key) is not None), None):
        detail = f"`{size}`. Remove it: sizes and frame rates are set for the whole run"
        raise BadRowError(f"a message part sizes its own {medium}", detail)
    if medium == "video":
        crop = {key: part[key] for key in ("video_start", "video_end") if part.get(key) is not None}
        if attached.videos and crop != attached.crop:
            raise BadRowError("the videos of one task have different crops", brief(part))
        attached.crop = crop

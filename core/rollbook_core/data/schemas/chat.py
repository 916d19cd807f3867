"""Chat messages in the spellings of many libraries, brought to {role, content}."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollbook_core.data.rows import BadRowError, Fields, brief
from rollbook_core.data.schemas.values import structured, truth
from rollbook_core.types import Message

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), "tool"),
    **dict.fromkeys(("gpt", "chatgpt", "chatbot", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
}
_CONTENT_KEYS = ("content", "value", "parts", "text", "message")
# The keys that say whether a message is trained on, and those that say the opposite.
_TRAINED = ("loss", "train", "training", "trainable", "loss_weight", "loss_scale", "compute_loss")
_TRAINED_UNLESS_ZERO = ("weight", "loss_mask", "step_loss_mask")
_MASKED = ("masked", "ignore", "ignore_loss", "no_loss")
_UNUSABLE = ("audio", "audios", "files", "attachments", "train_detail")
_SIZES = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height"),
    *("fps", "nframes", "min_frames", "max_frames"),
)
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value|weight|loss)["']\s*:""")


@dataclass
class MessageMedia:
    """The media that content parts name. None stands for the next one in the row's column."""

    images: list[object] = field(default_factory=list)
    videos: list[object] = field(default_factory=list)
    crop: Fields = field(default_factory=dict)


def maybe_chat(value: object) -> object:
    """Return the messages that text spells, as in a table's cell; else `value`."""
    if not isinstance(value, str) or not _CHAT_AS_TEXT.match(value):
        return value
    if isinstance(parsed := structured(value), str):
        raise BadRowError("the messages are not valid JSON", brief(value))
    return parsed


def read_messages(value: object, attached: MessageMedia) -> list[Message]:
    items = maybe_chat(value)
    if not isinstance(items, list) or not items:
        raise BadRowError("the prompt is neither text nor a list of messages", brief(value))
    messages: list[Message] = []
    for item in items:
        message = _message(item, attached)
        # ms-swift gives each call of a turn a message of its own.
        if _written_role(item) == "tool_call" and messages and messages[-1]["role"] == "assistant":
            turn = messages[-1]
            calls = turn.get("tool_calls", []) + message["tool_calls"]
            turn |= message | turn  # it gains the keys that it lacks
            turn["tool_calls"] = calls
        else:
            messages.append(message)
    return messages


def role_of(message: object) -> str | None:
    return _ROLES.get(_written_role(message)) if isinstance(message, dict) else None


def content_of(message: Message) -> object:
    lowered = _lowered(message)
    return lowered.get(_content_key(lowered))


def is_only_context(reply: Message) -> bool:
    """Return whether a reply, as it was written, is to be left out of the loss."""
    keys = {key: value for key, value in _lowered(reply).items() if value is not None}
    _read_weight("assistant", keys)
    return truth(keys.get("weight")) is False


def _written_role(message: Message) -> str:
    lowered = _lowered(message)
    return str(lowered.get("role") or lowered.get("from")).strip().lower()


def _content_key(lowered: Message) -> str:
    return next((key for key in _CONTENT_KEYS if lowered.get(key) is not None), "content")


def _lowered(message: Message) -> Message:
    return {key.strip().lower(): value for key, value in message.items()}


def _message(item: Any, attached: MessageMedia) -> Message:
    if (role := role_of(item)) is None:
        detail = f"expected system, user, assistant or tool in {brief(item)}"
        raise BadRowError("a message has no known role", detail)
    # Parquet gives every message the keys of all the others, as nulls.
    rest = {key: value for key, value in _lowered(item).items() if value is not None}
    content = rest.pop(_content_key(rest), None)
    rest = {key: value for key, value in rest.items() if key not in ("role", "from", "value")}
    if unusable := next((key for key in _UNUSABLE if rest.get(key)), None):
        raise BadRowError(f"a message has `{unusable}`, which cannot be used", "remove it")
    if _written_role(item) in ("function_call", "tool_call"):  # ShareGPT and ms-swift
        content, rest["tool_calls"] = "", content or rest.get("tool_calls")
        if not rest["tool_calls"]:
            raise BadRowError("a tool call is empty", brief(item))
    if calls := structured(rest.pop("tool_calls", None) or rest.pop("function_call", None)):
        rest["tool_calls"] = calls if isinstance(calls, list) else [calls]
    markers = _own_images(rest, attached)
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content = "".join([_part(part, attached, rest) for part in content])
    elif content is None and rest.get("tool_calls"):
        content = ""
    elif isinstance(content, int | float) and not isinstance(content, bool):
        content = str(content)
    if not isinstance(content, str):
        raise BadRowError("a message has no text", brief(item))
    if rest:
        _read_weight(role, rest)
    return {"role": role, "content": content if "<image>" in content else markers + content, **rest}


def _own_images(rest: Message, attached: MessageMedia) -> str:
    """Take the pictures that stand beside a message's text, as Ollama has them."""
    key = next((key for key in ("images", "image", "image_url") if rest.get(key)), None)
    given = rest.pop(key) if key else []
    images = given if isinstance(given, list) else [given]
    attached.images += images
    return "<image>" * len(images)


def _read_weight(role: str, rest: Message) -> None:
    """Bring each way of leaving a reply out of the loss to `weight: 0`."""
    if role == "assistant" and "mask" in rest:
        raise BadRowError("a reply's `mask` could mean either", "write `weight: 0` or `weight: 1`")
    if role == "assistant" and rest.get("label") is False:  # Axolotl's
        del rest["label"]
        rest["weight"] = 0
    for key in [key for key in (*_TRAINED, *_TRAINED_UNLESS_ZERO, *_MASKED) if key in rest]:
        switch = truth(rest[key])
        if role != "assistant":
            if switch is not False and key in _TRAINED:
                detail = f"`{key}` on a {role} message. Remove it: only replies are trained on"
                raise BadRowError("a message that is no reply asks to be trained on", detail)
        elif switch is None:
            detail = f"{brief(rest[key])}. A reply is trained on or not, so write 1 or 0"
            raise BadRowError(f"a message's `{key}` is neither 0 nor 1", detail)
        elif switch == (key in _MASKED) and (key != "weight" or rest[key] not in (0, "0")):
            del rest[key]
            rest["weight"] = 0


def _are_parts(content: Any) -> bool:
    kinds = (str(part.get("type")) if isinstance(part, dict) else "" for part in content)
    return bool(content) and all(re.search("text|image|video", kind) for kind in kinds)


def _part(part: object, attached: MessageMedia, rest: Message) -> str:
    """Return a part's text. Its media go to `attached`, and its reasoning or call to `rest`."""
    if isinstance(part, str):
        return part
    part = (
        {k: v for k, v in part.items() if v is not None} if isinstance(part, dict) else {"": part}
    )
    if key := next((k for k in (*_TRAINED, "weight") if not truth(part.get(k, True))), None):
        raise BadRowError(f"a message part has its own `{key}`", "set it on the whole message")
    media = [key for key in ("image", "image_url", "video", "video_url") if part.get(key)]
    kind = str(part.get("type", media[0] if media else "text"))
    text = part.get("text", part.get("value", part.get(kind)))
    if kind.endswith("text") and isinstance(text, str):
        return text
    if kind in ("reasoning", "thinking") and isinstance(text, str):
        rest["reasoning_content"] = rest.get("reasoning_content", "") + text
        return ""
    if kind == "tool_call" and isinstance(call := structured(text), dict):
        rest.setdefault("tool_calls", []).append(call)
        return ""
    for medium, found in (("image", attached.images), ("video", attached.videos)):
        if medium in kind:
            _read_options(part, medium, attached)
            found.append(_reference(part, medium))
            return f"<{medium}>" + ("" if "type" in part else str(part.get("text", "")))
    raise BadRowError("a message part is not text, an image or a video", brief(part))


def _reference(part: Fields, medium: str) -> Any:
    if isinstance(source := part.get("source"), dict) and source.get("data"):  # Anthropic's
        return f"data:{source.get('media_type', '')};base64,{source['data']}"
    keys = (medium, f"{medium}_url", "url", "path", "value", "source", "base64")
    return next((part[key] for key in keys if part.get(key)), None)


def _read_options(part: Fields, medium: str, attached: MessageMedia) -> None:
    """qwen-vl-utils lets each part choose its crop and its sizes."""
    if size := next((key for key in _SIZES if part.get(key) is not None), None):
        detail = f"`{size}`. Remove it: sizes and frame rates are set for the whole run"
        raise BadRowError(f"a message part sizes its own {medium}", detail)
    if medium == "video":
        crop = {key: part[key] for key in ("video_start", "video_end") if part.get(key) is not None}
        if attached.videos and crop != attached.crop:
            raise BadRowError("the videos of one task have different crops", brief(part))
        attached.crop = crop


def last_user_message(messages: Sequence[Message]) -> Message:
    """Return that message itself, not a copy. A chat without one gives an empty message."""
    from_user = (message for message in reversed(messages) if message["role"] == "user")
    return next(from_user, {"role": "user", "content": ""})

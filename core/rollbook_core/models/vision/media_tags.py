"""Pictures inside a message's text, so that whatever joins or quotes text carries them along.

A media tag is a `MediaItem` written as a string, behind a secret of this process. A message's
content can so stay plain text, however many pictures it has. placeholders.py turns tags into ids.
"""

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import asdict

from rollbook_core.errors import DataError
from rollbook_core.types import MediaItem, Message, Task, as_messages

SHOWN = "shown_media"  # the column that lists a stored task's pictures, images first

# Only this process knows it, so no task or tool can forge a tag.
_SECRET = secrets.token_hex(12)
MEDIA_TAG = re.compile(f"(\ue000{_SECRET}[0-9a-f]+\ue001)")
_MARKER = re.compile("<(image|video)>")


def media_tag(picture: MediaItem) -> str:
    return f"\ue000{_SECRET}{json.dumps(asdict(picture)).encode().hex()}\ue001"


def picture_at(text: str) -> MediaItem:
    return MediaItem.of(json.loads(bytes.fromhex(text[1 + len(_SECRET) : -1])))


def kind_of(picture: MediaItem) -> str:
    return "video" if picture.times else "image"


def pictures_in(messages: Iterable[Message]) -> tuple[MediaItem, ...]:
    found = (each for message in messages for each in MEDIA_TAG.findall(message["content"]))
    return tuple(map(picture_at, dict.fromkeys(found)))


def readable(text: str) -> str:
    """Return text for readers that cannot be shown pictures."""
    return MEDIA_TAG.sub(lambda found: f"[{kind_of(picture_at(found[0]))}]", text)


def prompt_of(task: Task) -> str | list[Message]:
    """Return a task's prompt with its pictures at their markers, and the others first."""
    if not (shown := [MediaItem.of(record) for record in task.columns.get(SHOWN, ())]):
        return task.prompt
    waiting = {kind: [p for p in shown if kind_of(p) == kind] for kind in ("image", "video")}

    def fill(marker: re.Match[str]) -> str:
        if not waiting[marker[1]]:
            raise DataError(f"the prompt has more {marker[0]} markers than {marker[1]}s")
        return media_tag(waiting[marker[1]].pop(0))

    messages = [
        each
        if each["role"] == "assistant"
        else each | {"content": _MARKER.sub(fill, each["content"])}
        for each in as_messages(task.prompt, None)
    ]
    unplaced = "".join(map(media_tag, waiting["image"] + waiting["video"]))
    first = next(each for each in messages if each["role"] == "user")
    first["content"] = unplaced + first["content"]
    return messages

"""A task's pictures, for rewards that must see them. BadRowError says why one cannot be shown."""

import base64
import io
import os
from typing import Any

from rollbook_core.data.media import has_media
from rollbook_core.data.names import IMAGES, VIDEOS
from rollbook_core.data.rows import BadRowError
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.models.vision.sources import Source
from rollbook_core.types import MediaItem, Message
from rollbook_rewarder.reward import Request

# Callers of the HTTP service name their columns themselves, and no layout has read them.
_UNREAD_COLUMNS = ("image", "images", "image_url", "video", "videos", "audio", "audios")


def has_pictures(request: Request) -> bool:
    task = request.task
    return bool(has_media(task) or task.columns.get(SHOWN) or _unread(request))


def as_chat_parts(request: Request) -> list[Message]:
    """Return the pictures as parts of an OpenAI message. A clip is its frames, with their times."""
    parts: list[Message] = []
    for label, png in _labelled(request):
        url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        parts += [{"type": "text", "text": label}] if label else []
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


def as_hugging_face_images(request: Request) -> list[dict[str, Any]]:
    """Return the images as ms-swift gives them: by path, or as bytes where there is no file."""
    paths = request.task.columns.get(IMAGES) or []
    if not request.may_read_files or not all(map(os.path.isfile, paths)):
        return [{"bytes": png, "path": None} for label, png in _labelled(request) if not label]
    return [{"bytes": None, "path": path} for path in paths]


def _labelled(request: Request) -> list[tuple[str, bytes]]:
    columns = request.task.columns
    if request.read_blob and columns.get(SHOWN):
        pictures = map(MediaItem.of, columns[SHOWN])
        return [frame for p in pictures for frame in _frames(p, request.read_blob(p.digest))]
    if columns.get(VIDEOS):
        raise BadRowError("a video's frames are chosen by a run, so it can be shown only in one")
    listed = columns.get(IMAGES) or []
    references = [*(listed if isinstance(listed, list) else [listed]), *_unread(request)]
    if not references:
        raise BadRowError("the run's stored pictures are not at hand")
    return [("", _read(reference, request.may_read_files)) for reference in references]


def _frames(picture: MediaItem, png: bytes) -> list[tuple[str, bytes]]:
    if not picture.times:
        return [("", png)]
    from rollbook_core.models.vision.images import from_png, to_png

    frames = zip(picture.times, from_png(png, picture.size), strict=False)
    return [(f"The video at {seconds:.2f} s:", to_png(frame[None])) for seconds, frame in frames]


def _read(reference: object, may_read_files: bool) -> bytes:
    from rollbook_core.models.vision.images import decode_image

    if not isinstance(reference, str) or not (may_read_files or reference.startswith("data:image")):
        raise BadRowError("only an image that is given as a data: URL can be shown")
    with Source("image", reference).open() as file:
        image = decode_image(file.read())
    image.save(stream := io.BytesIO(), "PNG", compress_level=1)
    return stream.getvalue()


def _unread(request: Request) -> list[object]:
    """Return what a task holds beside text, where it came through no task reader."""
    prompt, found = request.task.prompt, list[object]()
    for message in () if isinstance(prompt, str) else prompt:
        for part in content if isinstance(content := message.get("content"), list) else ():
            if isinstance(part, dict) and part.get("type") not in ("text", "input_text"):
                value = part.get("image_url") or part.get("image") or part
                found.append(value.get("url", value) if isinstance(value, dict) else value)
    for name in () if request.may_read_files else _UNREAD_COLUMNS:
        if value := request.task.columns.get(name):
            found += value if isinstance(value, list) else [value]
    return found

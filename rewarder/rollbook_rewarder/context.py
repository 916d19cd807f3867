"""What the policy was shown, rebuilt for the rewards that must see it too.

That is the system prompt, the task with its documents, tools and images, and what an environment
said during the episode. A reward that saw less would score an answer to another question, so an
image that cannot be shown raises BadRowError and is never left out.
"""

import base64
import io
import json
import os
from typing import NamedTuple, TypedDict

from rollbook_core.data.media import has_media
from rollbook_core.data.names import IMAGES, KNOWN, VIDEOS
from rollbook_core.data.rows import BadRowError, fold
from rollbook_core.models.conversations import kwargs_of
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.models.vision.sources import Source
from rollbook_core.types import MediaItem, Message, as_messages
from rollbook_rewarder.reward import Request

# Callers of the HTTP service name their columns themselves, and no row schema has read them.
_RAW_MEDIA_COLUMNS = ("image", "images", "image_url", "video", "videos", "audio", "audios")


class HuggingFaceImage(TypedDict):
    bytes: bytes | None
    path: str | None


class _Image(NamedTuple):
    png: bytes
    caption: str = ""  # only a video's frame has one


def prompt_messages(request: Request, index: int) -> list[Message]:
    """Return what a completion was asked. An environment may open each episode differently."""
    prompt = request.task.prompt or ""
    if isinstance(prompt, list):  # a caller of the HTTP service may leave roles out
        prompt = [{"role": "user", "content": ""} | message for message in prompt]
    messages = as_messages(prompt, request.system_prompt)
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages = messages[:-1]  # a prefilled start, which is part of the reply
    episode = request.episode(index)
    if episode and episode.opening:
        text = f"{messages[-1]['content']}\n\n{episode.opening}"
        messages = [*messages[:-1], messages[-1] | {"content": text}]
    return messages


def full_prompt(request: Request, index: int) -> list[Message]:
    """Return the prompt with the documents and tools that a chat template set beside it."""
    *earlier, last = prompt_messages(request, index)
    task = request.task
    extras = {"Documents": kwargs_of(task).get("documents"), "Tools": task.columns.get("tools")}
    if texts := [f"{name}: {_as_json(value)}" for name, value in extras.items() if value]:
        last = last | {"content": "\n\n".join([*texts, text_of(last)])}
    return [*earlier, last]


def missing_from_prompt(request: Request) -> str | None:
    """Say what a row's prompt seems to lack. Only a run has checked its tasks."""
    task = request.task
    if request.is_from_a_run:
        return None
    if not task.prompt:
        for name, value in task.columns.items():
            if fold(name) not in KNOWN and isinstance(value, str) and len(value.split()) > 1:
                return f"there is no prompt. If `{name}` holds it, map that column to `prompt`"
    if "<image>" in str(task.prompt) and not shows_media(request):
        return "the prompt has an <image> marker, but there is no image"
    return None


def earlier_turns(request: Request, index: int) -> list[Message]:
    """Return an episode's exchanges with its environment before the last reply.

    Tool calls are the model's own work, like its reasoning, and ask it nothing new.
    """
    if (episode := request.episode(index)) is None:
        return []
    messages: list[Message] = []
    for turn in episode.turns[:-1]:
        if turn.observation is not None:
            messages.append({"role": "assistant", "content": turn.text})
            messages.append({"role": "user", "content": turn.observation})
    return messages


def final_reply(request: Request, index: int) -> str:
    """Return the completion, after its prefilled start if it does not hold that already."""
    text, prompt = request.completions[index], request.task.prompt
    is_prefilled = prompt and isinstance(prompt, list) and prompt[-1].get("role") == "assistant"
    if request.is_from_a_run or not is_prefilled:
        return text
    start = text_of(as_messages(prompt, None)[-1])
    return text if start.strip() in text else start + text


def reply_messages(request: Request, index: int) -> list[Message]:
    """Return all that follows the prompt."""
    last = {"role": "assistant", "content": final_reply(request, index)}
    return [*earlier_turns(request, index), last]


def text_of(message: Message) -> str:
    """Return a message's text, with a marker for each part that is not text."""
    content = message.get("content") or ""
    if not isinstance(content, list):
        return str(content)
    parts = [part for part in content if isinstance(part, dict)]
    return " ".join(str(part.get("text") or f"[{part.get('type')}]") for part in parts)


def transcript(messages: list[Message]) -> str:
    if len(messages) == 1 and not messages[0].get("tool_calls"):
        return text_of(messages[0])
    lines = []
    for message in messages:
        line = f"{message.get('role')}: {text_of(message)}"
        if calls := message.get("tool_calls"):
            line += f" [calls {_as_json(calls)}]"
        lines.append(line)
    return "\n\n".join(lines)


def _as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def shows_media(request: Request) -> bool:
    task = request.task
    return bool(has_media(task) or task.columns.get(SHOWN) or _raw_media(request))


def images_as_chat_parts(request: Request) -> list[Message]:
    """Return the images as parts of an OpenAI message. A video is its frames, with their times."""
    parts: list[Message] = []
    for image in _images(request):
        if image.caption:
            parts.append({"type": "text", "text": image.caption})
        url = f"data:image/png;base64,{base64.b64encode(image.png).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


def images_for_swift(request: Request) -> list[HuggingFaceImage]:
    """Return the images as ms-swift gives them: by path, or as bytes where there is no file."""
    paths = request.task.columns.get(IMAGES) or []
    if request.may_read_files and all(map(os.path.isfile, paths)):
        return [{"bytes": None, "path": path} for path in paths]
    return [{"bytes": image.png, "path": None} for image in _images(request) if not image.caption]


def _images(request: Request) -> list[_Image]:
    columns = request.task.columns
    if request.read_blob and columns.get(SHOWN):
        images = []
        for item in map(MediaItem.of, columns[SHOWN]):
            images += _frames(item, request.read_blob(item.digest))
        return images
    if columns.get(VIDEOS):
        raise BadRowError("a video's frames are chosen by a run, so it can be shown only in one")
    references = [*_as_list(columns.get(IMAGES)), *_raw_media(request)]
    if not references:
        raise BadRowError("the run's stored pictures are not at hand")
    return [_Image(_read_as_png(each, request.may_read_files)) for each in references]


def _frames(item: MediaItem, png: bytes) -> list[_Image]:
    if not item.times:
        return [_Image(png)]
    from rollbook_core.models.vision.images import from_png, to_png

    return [
        _Image(to_png(frame[None]), f"The video at {seconds:.2f} s:")
        for seconds, frame in zip(item.times, from_png(png, item.size), strict=False)
    ]


def _read_as_png(reference: object, may_read_files: bool) -> bytes:
    from rollbook_core.models.vision.images import decode_image

    if not isinstance(reference, str) or not (may_read_files or reference.startswith("data:image")):
        raise BadRowError("only an image that is given as a data: URL can be shown")
    with Source("image", reference).open() as file:
        image = decode_image(file.read())
    stream = io.BytesIO()
    image.save(stream, "PNG", compress_level=1)
    return stream.getvalue()


def _raw_media(request: Request) -> list[object]:
    """Return what a task holds beside text, where it came through no task reader."""
    task = request.task
    found: list[object] = []
    messages = [] if isinstance(task.prompt, str) else task.prompt
    for message in messages:
        if not isinstance(content := message.get("content"), list):
            continue
        for part in content:
            if isinstance(part, dict) and part.get("type") not in ("text", "input_text"):
                value = part.get("image_url") or part.get("image") or part
                found.append(value.get("url", value) if isinstance(value, dict) else value)
    if not request.may_read_files:
        for name in _RAW_MEDIA_COLUMNS:
            found += _as_list(task.columns.get(name))
    return found


def _as_list(value: object) -> list[object]:
    if not value:
        return []
    return value if isinstance(value, list) else [value]

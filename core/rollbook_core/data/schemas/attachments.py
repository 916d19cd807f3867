"""A row's pictures and videos, whatever its columns call them."""

import mimetypes
import re
from collections.abc import Iterator
from typing import Any

from rollbook_core.data.media import SUPPORTED_MEDIA, MediaFolder, fingerprint, is_missing
from rollbook_core.data.names import IMAGES, VIDEOS
from rollbook_core.data.rows import BadRowError, ColumnError, DeclaredMedia, fold
from rollbook_core.data.schemas.chat import MessageMedia
from rollbook_core.data.schemas.context import FileContext, Prompt
from rollbook_core.data.schemas.question import NUMBERED_IMAGE, text_of
from rollbook_core.data.schemas.row_view import RowView, is_empty
from rollbook_core.data.schemas.values import structured

ByColumn = dict[str, list[object]]  # media as the row wrote them: paths, URLs or objects

_TYPES = mimetypes.MimeTypes()  # Python's own table, so that every machine reads a file alike
_SUFFIXES = {"webp": "image", "mkv": "video", "flac": "audio", "ogg": "audio", "m4a": "audio"}
_BASE64 = {"iVBORw0KGgo": "image/png", "/9j/": "image/jpeg", "R0lGOD": "image/gif"}
_ATTACHED_FILE = re.compile(r"filenames?$")
# Names that say only "the picture". Several of them in a row are forms of one picture.
_GENERIC = re.compile(
    r"(?:decoded|raw|original|orig|image|img|picture|pic|photo|video|media|file|name|path|url|link|bytes|data"
    r"|base64|b64|id|jpe?g|png|webp|s)+"
)
_NOT_PART_OF_PROMPT = re.compile(
    "answer|solution|target|label|mask|output|explanation|rationale|edited|thumbnail|preview|^gt"
    "|^original(?:image|video)paths"
)
_NUMBERED = re.compile(r"(?:image|img)(\d+)")
_CONTAINERS = (dict, list)
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".PNG", ".JPG", ".JPEG")


def attach(prompt: Prompt, view: RowView, attached: MessageMedia, context: FileContext) -> Prompt:
    """Put the paths in `image_paths` and `video_paths`. Return the prompt, with plain markers."""
    others = other_media(view, context)
    if not (others["image"] or attached.images or view.name("images") or view.name("videos")):
        others["image"] = _pictures_by_value(view, context)
    numbered = {
        int(found[1]): name
        for name in others["image"]
        if (found := _NUMBERED.fullmatch(fold(name)))
    }
    if numbered and NUMBERED_IMAGE.search(text_of(prompt)):
        prompt = _place_numbered(prompt, view, numbered, others["image"], attached)
    for kind, column, in_parts, folder in (
        ("image", IMAGES, attached.images, context.images),
        ("video", VIDEOS, attached.videos, context.videos),
    ):
        is_named = in_parts or others[kind] or f"{kind}s" in view.roles
        if is_named and (paths := _paths(view, in_parts, others[kind], folder)):
            view.fields[column] = paths
    view.fields.update(attached.crop)
    return prompt


def may_have_media(view: RowView) -> bool:
    roles = view.roles
    if "images" in roles or "videos" in roles or "files" in roles:
        return True
    return any(isinstance(v, _CONTAINERS) or _looks_like_picture(v) for v in view.fields.values())


def _looks_like_picture(value: object) -> bool:
    return isinstance(value, str) and (
        value.endswith(_PICTURE_SUFFIXES) or value.startswith("data:image/")
    )


def _pictures_by_value(view: RowView, context: FileContext) -> ByColumn:
    """Under a name such as `scan` or `frames`, a picture counts only if it is there to be shown."""
    if "images" in view.mapped:
        return {}
    used = {name for role, names in view.roles.items() if role != "id" for name in names}
    found = {}
    for name, value in view.fields.items():
        items = value if isinstance(value, list) else [value]
        if not items or not all(map(_looks_like_picture, items)):
            continue
        paths = [context.images.resolve(item, check=False) for item in items]
        exists = not any(is_missing(path) or path.startswith("http") for path in paths)
        if exists and name not in used and not _NOT_PART_OF_PROMPT.search(fold(name)):
            found[name] = items
    return found


def other_media(view: RowView, context: FileContext | None) -> dict[str, ByColumn]:
    """Return, by kind and by column, the media outside `images` and `videos`.

    Without a context the task came from no file, and no path in it is looked at.
    """
    found: dict[str, ByColumn] = {"image": {}, "video": {}}
    roles = view.roles
    known = {name for role in ("images", "videos", "metadata") for name in roles.get(role, ())}
    for name, value in view.fields.items():
        if name in known or is_empty(value):
            continue
        media: list[tuple[str | None, object]] = [(each.kind, each) for each in _declared(value)]
        if not media and name in roles.get("files", ()):
            listed = structured(value)
            items = listed if isinstance(listed, list) else [listed]
            media = [(_kind_of(item, name, context), item) for item in items]
        if not media or _NOT_PART_OF_PROMPT.search(fold(name)):
            continue
        for kind, item in media:
            if kind in found and f"{kind}s" not in view.mapped:
                found[kind].setdefault(name, []).append(item)
            elif kind and kind not in found and not (context and context.for_scoring):
                raise ColumnError(name, f"holds {kind}", SUPPORTED_MEDIA)
    return found


def _declared(value: object) -> Iterator[DeclaredMedia]:
    if isinstance(value, DeclaredMedia):
        yield value
    elif isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, _CONTAINERS):
                yield from _declared(item)


def _kind_of(item: object, column: str, context: FileContext | None) -> str | None:
    """Tell a picture from a `file_name` of `main.py`, or a `figure` of 3."""
    if isinstance(item, dict):
        item = next((item[key] for key in ("path", "url", "bytes") if item.get(key)), None)
    if not isinstance(item, str):
        return None
    if (item := _as_reference(item)).startswith("data:"):
        kind = item[5:].partition("/")[0]
        unstated = "video" if "video" in fold(column) else "image"
        return kind if kind in ("image", "video", "audio") else unstated
    path = (item.partition("?")[0] if "://" in item else item).strip()
    suffix = path.rpartition(".")[2].lower() if "." in path and "\n" not in path else ""
    kind = _SUFFIXES.get(suffix) or _TYPES.types_map[True].get(f".{suffix}", "").partition("/")[0]
    if kind in ("image", "video", "audio"):
        return kind
    is_document = suffix in ("pdf", "xlsx", "xls", "docx", "pptx", "zip")
    # A document that is not here is only where the task came from.
    if context and is_document and _ATTACHED_FILE.search(fold(column)):
        return None if is_missing(context.images.path(path)) else "a document"
    return None


def _as_reference(item: object) -> Any:
    """VLMEvalKit's tables hold a picture as bare base64."""
    if isinstance(item, str) and "." not in item:
        for start, media_type in _BASE64.items():
            if item.startswith(start):
                return f"data:{media_type};base64,{item}"
    return item


def _place_numbered(
    prompt: Prompt,
    view: RowView,
    numbered: dict[int, str],
    others: ByColumn,
    attached: MessageMedia,
) -> Prompt:
    """Show MMMU's `image_2` wherever the text says `<image 2>`."""

    def place(marker: re.Match[str]) -> str:
        if (name := numbered.get(int(marker[1]))) is None:
            raise BadRowError("the prompt marks an image that the row lacks", marker[0])
        attached.images.append(others[name][0])
        return "<image>"

    texts = [text_of(prompt), *(v for v in view.fields.values() if isinstance(v, str))]
    marked = {int(number) for text in texts for number in NUMBERED_IMAGE.findall(text)}
    if isinstance(prompt, str):
        prompt = NUMBERED_IMAGE.sub(place, prompt)
    else:
        prompt = [each | {"content": NUMBERED_IMAGE.sub(place, each["content"])} for each in prompt]
    for number in marked & numbered.keys():  # those that only the explanation marks are not shown
        del others[numbered[number]], view.fields[numbered[number]]
    return prompt


def _paths(
    view: RowView, in_parts: list[object], others: ByColumn, folder: MediaFolder
) -> list[str]:
    role = f"{folder.kind}s"
    references: list[object] = []
    while view.name(role) is not None:
        value = structured(view.take(role))
        if role in view.mapped or not references:
            references += [
                each
                for each in (value if isinstance(value, list) else [value])
                if each is not None and each is not False
            ]
    view.take(role)
    references = _with_others(view, references, in_parts, others, folder)
    if in_parts.count(None) > len(references):
        raise BadRowError(f"a message has a place for more {role} than the row has")
    listed = iter(references)
    ordered = [*(part or next(listed) for part in in_parts), *listed]
    return [folder.resolve(_as_reference(reference)) for reference in ordered]


def _with_others(
    view: RowView,
    references: list[object],
    in_parts: list[object],
    others: ByColumn,
    folder: MediaFolder,
) -> list[object]:
    """Add the pictures of the other columns, unless they only repeat one that the row has."""

    def path_of(reference: object) -> str:
        return folder.resolve(_as_reference(reference), check=False)

    def exists(reference: object) -> bool:
        return not is_missing(path := path_of(reference)) and not path.startswith("http")

    has_usual = bool(references or any(in_parts))
    for name in sorted(others, key=lambda name: not _GENERIC.fullmatch(fold(name))):
        items, shown = others[name], [*filter(None, in_parts), *references]
        if shown and _GENERIC.fullmatch(fold(name)):
            if any(in_parts) or all(map(exists, references)) or not all(map(exists, items)):
                continue
            references = items  # MathVista's `image` names a file that `decoded_image` holds
        elif has_usual and all(path_of(item).startswith("http") for item in items):
            continue  # where the picture came from, such as `source_image_url`
        else:
            seen = {fingerprint(path_of(each)) for each in shown if has_usual}
            references = references + [i for i in items if fingerprint(path_of(i)) not in seen]
        # Its name stays for rewards, but its bytes would be stored with every task.
        if any(path_of(item).startswith("data:") for item in items):
            view.fields[name] = _without(view.fields[name], items)
    return references


def _without(value: object, media: list[object]) -> Any:
    if value in media:
        return None
    if isinstance(value, dict):
        return {key: _without(item, media) for key, item in value.items()}
    return [_without(item, media) for item in value] if isinstance(value, list) else value

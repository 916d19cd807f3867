"""Bounds on what goes to a tool and on what comes back."""

import base64
import io
from collections.abc import Iterable
from typing import Any

from rollbook_sampler.tools.results import ToolImage, json_text
from rollbook_sampler.tools.tool import CallError

MAX_ARGUMENT_DEPTH = 32
MAX_IMAGES = 8
MAX_IMAGE_BYTES = 8 * 2**20
MAX_IMAGE_PIXELS = 25_000_000
_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP")


def argument_texts(value: Any, depth: int = 0) -> Iterable[str]:
    """Yield every key and value as text, refusing what JSON cannot carry.

    The SDK's writer would fail on it, and take a shared connection down with it.
    """
    if depth > MAX_ARGUMENT_DEPTH:
        raise CallError("invalid arguments", f"They are nested over {MAX_ARGUMENT_DEPTH} deep.")
    if isinstance(value, dict | list | tuple):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from argument_texts(each, depth + 1)
        return
    try:
        text = value if isinstance(value, str) else json_text(value)
        text.encode()
    except (TypeError, ValueError):
        raise CallError("invalid arguments", "They hold a value that is not JSON.") from None
    if isinstance(value, float) and text in ("NaN", "Infinity", "-Infinity"):
        raise CallError("invalid arguments", f"{text} is not a JSON number.")
    yield text


def cut(text: str, limit: int) -> str:
    kept = text[:limit].encode(errors="replace").decode()  # tokenizers refuse lone surrogates
    return kept if len(text) <= limit else f"{kept}\n[cut at {limit} of {len(text)} characters]"


def decode_image(mime_type: str, encoded: str) -> ToolImage:
    """Bad base64 gives an empty image, which `sound_images` leaves out with a note."""
    try:
        return ToolImage(mime_type, base64.b64decode(encoded))
    except ValueError:
        return ToolImage(mime_type, b"")


def sound_images(images: tuple[ToolImage, ...]) -> tuple[tuple[ToolImage, ...], list[str]]:
    """Return the images that a model can be shown, and notes on the others."""
    kept, notes = [], []
    for number, image in enumerate(images[:MAX_IMAGES], 1):
        try:
            kept.append(_checked(image))
        except ValueError as error:
            notes.append(f"[image {number} left out: {error}]")
    if len(images) > MAX_IMAGES:
        notes.append(f"[only the first {MAX_IMAGES} of {len(images)} images are kept]")
    return tuple(kept), notes


def _checked(image: ToolImage) -> ToolImage:
    from PIL import Image

    if len(image.data) > MAX_IMAGE_BYTES:
        raise ValueError(f"larger than {MAX_IMAGE_BYTES >> 20} MiB")
    too_large = ValueError(f"more than {MAX_IMAGE_PIXELS:,} pixels")
    try:
        with Image.open(io.BytesIO(image.data), formats=_IMAGE_FORMATS) as opened:
            pixels, mime_type = opened.width * opened.height, opened.get_format_mimetype()
            opened.verify()
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError):
        raise ValueError("not a readable PNG, JPEG, GIF, WebP or BMP") from None
    if pixels > MAX_IMAGE_PIXELS:
        raise too_large
    return ToolImage(mime_type or image.mime_type, image.data)

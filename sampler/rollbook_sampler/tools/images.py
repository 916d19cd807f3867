"""Keeping those of a tool's images that are readable and of a bounded size."""

import base64
import io
import zlib

from PIL import Image

from rollbook_sampler.tools.tool import ToolImage

MAX_IMAGES = 8
MAX_IMAGE_BYTES = 8 * 2**20
MAX_IMAGE_PIXELS = 25_000_000
_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP")
_PNG_MARK = b"\x89PNG\r\n\x1a\n"


def decode_image(mime_type: str, encoded: str) -> ToolImage:
    """Bad base64 gives an empty image, which `valid_images` leaves out with a note."""
    try:
        return ToolImage(mime_type, base64.b64decode(encoded))
    except ValueError:
        return ToolImage(mime_type, b"")


def valid_images(images: tuple[ToolImage, ...]) -> tuple[tuple[ToolImage, ...], list[str]]:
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
    if len(image.data) > MAX_IMAGE_BYTES:
        raise ValueError(f"larger than {MAX_IMAGE_BYTES >> 20} MiB")
    data = _without_damaged_extras(image.data)
    too_large = ValueError(f"more than {MAX_IMAGE_PIXELS:,} pixels")
    try:
        with Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as opened:
            pixels, mime_type = opened.width * opened.height, opened.get_format_mimetype()
            opened.verify()
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError):
        raise ValueError("not a readable PNG, JPEG, GIF, WebP or BMP") from None
    if pixels > MAX_IMAGE_PIXELS:
        raise too_large
    return ToolImage(mime_type or image.mime_type, data)


def _without_damaged_extras(data: bytes) -> bytes:
    """Viewers skip a PNG's optional chunks if their checksums are wrong. Pillow refuses it all."""
    if not data.startswith(_PNG_MARK):
        return data
    kept, start = [_PNG_MARK], len(_PNG_MARK)
    while start < len(data):
        chunk = data[start : start + 12 + int.from_bytes(data[start : start + 4])]
        is_optional = chunk[4:5].islower()
        if not is_optional or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept.append(chunk)
        start += len(chunk)
    return b"".join(kept)

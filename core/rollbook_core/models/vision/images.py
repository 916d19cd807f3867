"""Decoding images as a viewer would show them, and storing frames without loss.

Code that runs text models imports this for its types, so each function imports what it needs.
"""

import io
import struct
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL import Image

Frames = NDArray[np.uint8]  # [frames, height, width, RGB]
Size = tuple[int, int]  # width, height
Read = Callable[[str], bytes]  # from a picture's digest to its blob

MAX_IMAGE_BYTES = 128 * 2**20
MAX_PIXELS = 64_000_000  # in an image, a video's frame, or all the frames that a model is shown
# Named, because Pillow would hand some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "PPM")
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def decode_image(data: bytes) -> "Image.Image":
    """Return the first frame, upright and in RGB, with white behind whatever is transparent."""
    from PIL import Image

    from rollbook_core.data.rows import BadRowError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about sizes, which are checked here, and metadata
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            refuse_oversized("image", image.size)
            if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
                raise BadRowError("the image has no fixed white", "save it with 8 or 16 bits")
            return _as_rgb(_upright(image))
    except Image.DecompressionBombError:
        raise BadRowError(f"the image has more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        detail = f"it is none of {', '.join(_FORMATS)}"
        raise BadRowError("the image cannot be read", detail) from None
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, struct.error) as error:
        raise BadRowError("the image cannot be read", str(error)) from None


def refuse_oversized(kind: str, size: Size) -> None:
    from rollbook_core.data.rows import BadRowError

    if size[0] * size[1] > MAX_PIXELS:
        detail = f"{size[0]} by {size[1]}"
        raise BadRowError(f"the {kind} has more than {MAX_PIXELS:,} pixels", detail)


def resized(image: "Image.Image", size: Size) -> NDArray[np.uint8]:
    from PIL import Image

    return np.array(image.resize(size, Image.Resampling.BICUBIC))


def to_png(frames: Frames) -> bytes:
    from PIL import Image

    stream = io.BytesIO()
    Image.fromarray(frames.reshape(-1, *frames.shape[2:])).save(stream, "PNG", compress_level=1)
    return stream.getvalue()


def from_png(data: bytes, size: Size) -> Frames:
    from PIL import Image

    return np.array(Image.open(io.BytesIO(data), formats=["PNG"])).reshape(-1, *size[::-1], 3)


def no_blobs(digest: str) -> bytes:
    """The `Read` of a model that is shown only text."""
    raise KeyError(digest)


def _upright(image: "Image.Image") -> "Image.Image":
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on a malformed one."""
    from PIL import ExifTags, Image

    image.load()  # which turns a TIFF, and removes its tag
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(Image.Transpose[turn])


def _as_rgb(image: "Image.Image") -> "Image.Image":
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, turning nearly all of it white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")

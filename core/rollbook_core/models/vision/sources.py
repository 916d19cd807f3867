"""The files and `data:` URLs that a task shows."""

import base64
import io
import os
from dataclasses import dataclass
from typing import BinaryIO

from rollbook_core.data.media import fingerprint
from rollbook_core.data.names import IMAGES, VIDEOS
from rollbook_core.data.rows import BadRowError
from rollbook_core.data.schemas.values import number
from rollbook_core.types import Task


@dataclass(frozen=True)
class Source:
    kind: str
    reference: str
    start: float | None = None
    end: float | None = None
    cached: str | None = None  # a folder that holds the video's frames

    @property
    def name(self) -> str:
        """A short form of the reference, to store and to show."""
        if not self.reference.startswith("data:"):
            return self.reference
        return f"sha256:{fingerprint(self.reference)}"

    def open(self) -> BinaryIO:
        if self.reference.startswith(("http://", "https://")):
            raise BadRowError(f"the {self.kind} is at a URL", "nothing is fetched. Download it")
        try:
            if self.reference.startswith("data:"):
                return io.BytesIO(base64.b64decode(self.reference.partition(",")[2]))
            if not os.path.isfile(self.reference):
                raise BadRowError(f"the {self.kind} file is missing")
            return open(self.reference, "rb")
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not valid base64"
            raise BadRowError(f"the {self.kind} cannot be read", cause or "") from None


def sources_of(task: Task) -> list[Source]:
    """Return a task's images, and then its videos."""
    columns = task.columns
    images = [Source("image", each) for each in columns.get(IMAGES) or ()]
    if not (videos := columns.get(VIDEOS)):
        return images
    start, end = (
        None if columns.get(name) is None else number(columns[name], name)
        for name in ("video_start", "video_end")
    )
    # Cached frames are those of the whole video.
    cached = columns.get("video_cache") if start is None and end is None else None
    return images + [Source("video", each, start, end, cached) for each in videos]

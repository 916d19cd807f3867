"""Finding the images and videos that rows name. Nothing is decoded or fetched here."""

import hashlib
import os
from dataclasses import dataclass
from functools import cache

from rollbook_core.data.names import IMAGES, VIDEOS
from rollbook_core.data.rows import BadRowError, brief
from rollbook_core.types import Task

SUPPORTED_MEDIA = "a model is given only text, images and videos"
_NOT_FILES = ("data:", "http://", "https://")
_OPTIONS = {"image": "data.image_folders", "video": "data.video_folder"}
_PIECES, _PIECE_BYTES = 256, 2**16


def has_media(task: Task) -> bool:
    """Return whether a task's prompt includes images or videos."""
    return bool(task.columns.get(IMAGES) or task.columns.get(VIDEOS))


def media_of(task: Task) -> list[str]:
    return [*(task.columns.get(IMAGES) or ()), *(task.columns.get(VIDEOS) or ())]


def is_missing(path: str) -> bool:
    return not path.startswith(_NOT_FILES) and not os.path.isfile(path)


def fingerprint(reference: str) -> str:
    """Tell contents apart wherever they are kept. A file that cannot be read has only its name."""
    if reference.startswith(_NOT_FILES):
        return hashlib.sha256(reference.encode(errors="replace")).hexdigest()
    try:
        if os.path.isfile(reference):
            status = os.stat(reference)
            return _hash_of_file(reference, status.st_size, status.st_ctime_ns)
    except OSError:
        pass
    return os.path.basename(reference)


@cache  # a run's start goes through its tasks several times
def _hash_of_file(path: str, size: int, _changed_at: int) -> str:
    """Read a small file whole, and evenly spaced pieces of a large one."""
    digest = hashlib.sha256(str(size).encode())
    with open(path, "rb") as file:
        for start in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
            file.seek(start)
            digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()


def locate(name: str, beside: str) -> str:
    """Return a path's absolute form: from the folder `beside`, unless it exists only from here."""
    name = os.path.expanduser(name)
    path = os.path.join(beside, name)
    return os.path.abspath(name if not os.path.exists(path) and os.path.exists(name) else path)


@dataclass(frozen=True)
class MediaFolder:
    """Where one kind of media is for one task file."""

    kind: str
    given: str | None
    beside: str
    check: bool

    def resolve(self, reference: object, *, check: bool = True) -> str:
        """Return an absolute path, or the URL that the row gave."""
        if isinstance(reference, dict):  # as Hugging Face, verl and OpenAI wrap it
            keys = ("bytes", "path", self.kind, "url")
            reference = next((reference[key] for key in keys if reference.get(key)), reference)
        if not isinstance(reference, str) or not reference.strip():
            raise BadRowError(f"the {self.kind} is not a path or a URL", brief(reference))
        if reference.startswith(_NOT_FILES):
            return reference
        path = self.path(reference.strip().removeprefix("file://"))
        if is_missing(path) and "\\" in reference:  # written on Windows
            path = self.path(reference.strip().replace("\\", "/"))
        if check and self.check and is_missing(path):
            detail = f"{path[:300]}. Set {_OPTIONS[self.kind]} to its folder"
            detail += f", or data.columns.{self.kind}s to null if tasks do without it"
            raise BadRowError(f"the {self.kind} file is missing", detail)
        return path

    def path(self, name: str) -> str:
        if self.given is None:
            return locate(name, self.beside)
        return os.path.abspath(os.path.join(os.path.expanduser(self.given), name))

"""Finding the images and videos that rows name. Nothing is decoded or fetched here."""

import os
from dataclasses import dataclass
from typing import Any

from rollbook_core.records import Task
from rollbook_core.tasks.names import IMAGES, VIDEOS
from rollbook_core.tasks.rows import BadRowError, brief

_NOT_FILES = ("data:", "http://", "https://")
_OPTIONS = {"image": "data.image_folders", "video": "data.video_folder"}


def has_media(task: Task) -> bool:
    """Return whether a task's prompt includes images or videos."""
    return bool(task.columns.get(IMAGES) or task.columns.get(VIDEOS))


def media_of(task: Task) -> list[str]:
    return [*(task.columns.get(IMAGES) or ()), *(task.columns.get(VIDEOS) or ())]


def is_missing(path: str) -> bool:
    return not path.startswith(_NOT_FILES) and not os.path.isfile(path)


def locate(name: str, beside: str) -> str:
    """Return a path's absolute form: from the folder `beside`, unless it exists only from here."""
    name = os.path.expanduser(name)
    path = os.path.join(beside, name)
    return os.path.abspath(name if not os.path.exists(path) and os.path.exists(name) else path)


@dataclass(frozen=True)
class Folder:
    """Where one kind of media is for one task file."""

    kind: str
    given: str | None
    beside: str
    check: bool

    def resolve(self, reference: Any) -> str:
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
        if self.check and is_missing(path):
            detail = f"{path[:300]}. Set {_OPTIONS[self.kind]} to its folder"
            raise BadRowError(f"the {self.kind} file is missing", detail)
        return path

    def path(self, name: str) -> str:
        if self.given is None:
            return locate(name, self.beside)
        return os.path.abspath(os.path.join(os.path.expanduser(self.given), name))

"""What layouts are told, and what they hand back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollbook_core.records import Message
from rollbook_core.tasks.layouts.record import ColumnMap
from rollbook_core.tasks.media import Folder
from rollbook_core.tasks.rows import Fields


@dataclass(frozen=True)
class Context:
    mapping: ColumnMap
    images: Folder
    videos: Folder
    frame_cache: str | None = None
    prompt_type: str = "v1"
    needs_prompt: bool = True  # scoring a completion may need none
    clamps_boxes: bool = True
    cached_videos: dict[str, str] = field(default_factory=dict)  # by their folders in the cache


class Draft(NamedTuple):
    """A task that may still lack its key."""

    layout: str
    key: str | None
    prompt: str | list[Message]
    answer: Any
    columns: Fields

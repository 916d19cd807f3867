"""What layouts are told, and what they hand back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollbook_core.data.media import Folder
from rollbook_core.data.rows import Fields
from rollbook_core.data.schemas.numbering import Numbering
from rollbook_core.data.schemas.record import ColumnMap
from rollbook_core.types import Message

Prompt = str | list[Message]


@dataclass(frozen=True)
class Context:
    mapping: ColumnMap
    images: Folder
    videos: Folder
    frame_cache: str | None = None
    prompt_type: str = "v1"
    only_scored: bool = False  # its completion is written already, so it may even lack a prompt
    clamps_boxes: bool = True
    numbering: Numbering = field(default_factory=Numbering)
    cached_videos: dict[str, str] = field(default_factory=dict)  # by their folders in the cache


class Draft(NamedTuple):
    """A task that may still lack its key."""

    layout: str
    key: str | None
    prompt: Prompt
    answer: Any
    columns: Fields
    ends_in_list: bool = False  # of choices, which the layout added

"""What a schema is told about the file, and the draft of a task that it hands back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rollbook_core.data.media import MediaFolder
from rollbook_core.data.rows import Fields
from rollbook_core.data.schemas.numbering import Numbering
from rollbook_core.data.schemas.row_view import ColumnMap
from rollbook_core.types import Message

Prompt = str | list[Message]


@dataclass(frozen=True)
class FileContext:
    """What holds for all the rows of one file."""

    mapping: ColumnMap
    images: MediaFolder
    videos: MediaFolder
    frame_cache: str | None = None
    prompt_type: str = "v1"
    for_scoring: bool = False  # its completion is written already, so it may even lack a prompt
    clamps_boxes: bool = True
    numbering: Numbering = field(default_factory=Numbering)
    cached_videos: dict[str, str] = field(default_factory=dict)  # by their folders in the cache


class TaskDraft(NamedTuple):
    """A task that may still lack its key."""

    schema: str  # in words, for the summary that `rollbook tasks` prints
    key: str | None
    prompt: Prompt
    answer: object
    columns: Fields
    ends_in_list: bool = False  # of choices, which the schema added

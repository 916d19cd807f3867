"""Tasks as they are sent and shown. Nothing in one can name code, a file or an address."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from rollbook.api.limits import MAX_MEDIA_PER_TASK, MAX_PRIORITY, MAX_TASKS_PER_REQUEST
from rollbook_core.data.names import IMAGES, LENGTH_LIMITS, VIDEOS
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.types import Message

DataUrl = Annotated[
    str,
    Field(
        pattern=r"^data:[^,]{0,100};base64,",
        description="The file itself, as `data:TYPE;base64,…`. No path or address is read.",
    ),
]
Name = Annotated[str, Field(min_length=1, max_length=200)]
_RESERVED = frozenset(
    (IMAGES, VIDEOS, SHOWN, "video_cache", "prompt", "answer", "reference_message", *LENGTH_LIMITS)
)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class NewTask(Body):
    prompt: Annotated[str, Field(min_length=1)] | list[Message] = Field(
        description="Text, or chat messages, of which a last one by the assistant is continued. "
        "`<image>` and `<video>` mark where pictures go."
    )
    answer: Any = Field(None, description="What rewards compare replies with.")
    key: Name | None = Field(None, description="Your name for it. Unset: `api/N`.")
    columns: dict[str, Any] = Field(
        default_factory=dict,
        description="Further values for rewards and environments. "
        "Passages, choices and options act as in a task file.",
    )
    images: list[DataUrl] = Field(default_factory=list, max_length=MAX_MEDIA_PER_TASK)
    videos: list[DataUrl] = Field(default_factory=list, max_length=MAX_MEDIA_PER_TASK)
    priority: int = Field(
        0,
        ge=-MAX_PRIORITY,
        le=MAX_PRIORITY,
        description="Higher goes first. Tasks from files come between 0 and -1.",
    )
    idempotency_key: Name | None = Field(
        None, description="Sending the task again with this key adds nothing."
    )

    @field_validator("columns")
    @classmethod
    def _names_are_free(cls, columns: dict[str, Any]) -> dict[str, Any]:
        if taken := _RESERVED.intersection(columns):
            raise ValueError(f"the column `{min(taken)}` is Rollbook's own")
        return columns


class NewTasks(Body):
    tasks: list[NewTask] = Field(max_length=MAX_TASKS_PER_REQUEST, fail_fast=True)


class Receipt(BaseModel):
    task_id: int
    created: bool = Field(description="False if its idempotency key was known.")
    held_out: bool = Field(description="True if it is skipped, as it repeats a held-out task.")


class Receipts(BaseModel):
    tasks: list[Receipt] = Field(description="In the order sent.")


class TaskContent(BaseModel):
    task_id: int
    key: str
    prompt: str | list[Message]
    answer: Any
    columns: dict[str, Any]


TaskStatus = Literal["pending", "running", "completed", "failed", "skipped", "unused"]


class StoredTask(TaskContent):
    split: Literal["train", "eval"]
    status: TaskStatus
    reason: str | None
    source: str = Field(description="`api`, or where it was read from.")
    priority: int | None
    idempotency_key: str | None

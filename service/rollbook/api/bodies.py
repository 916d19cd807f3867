"""Tasks and episodes as they are sent and shown, and how much a caller may send.

Nothing in a request can name code, a file or an address. docs/reference/api.md states each limit.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from rollbook_core.data.names import IMAGES, LENGTH_LIMITS, VIDEOS
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.types import Message

MAX_BODY_BYTES = 32 << 20
MAX_QUEUED_TASKS = 1_000_000
MAX_TASKS_PER_REQUEST = 10_000
MAX_TASK_CHARACTERS = 4_000_000
MAX_MEDIA_PER_TASK = 64
MAX_PRIORITY = 1_000_000
MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_WAITING_REQUESTS = 4096
MAX_WAIT_SECONDS = 60
MAX_REPLY_SECONDS = 540  # under the 600 that OpenAI's clients wait
GONE = "episode_over"  # the code with which a stream ends where a request would get a 410


@dataclass(frozen=True)
class Limits:
    body_bytes: int = MAX_BODY_BYTES
    queued_tasks: int = MAX_QUEUED_TASKS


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


class Opening(Body):
    wait: float = Field(
        0, ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for an episode to be offered."
    )


class Ending(Body):
    reward: float | None = Field(None, description="What the reward `environment` scores.")
    error: str | None = Field(
        None, min_length=1, max_length=2000, description="Give up: it gets no reward, not even 0."
    )

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if self.error and self.reward is not None:
            raise ValueError("send a reward or an error, not both")
        return self


class EpisodeState(BaseModel):
    episode_id: int
    group_id: int
    task_id: int
    split: Literal["train", "eval"]
    status: Literal["offered", "open", "finished", "failed", "expired", "dropped"]
    reason: str | None
    reward: float | None
    timeout: float = Field(description="Seconds of silence after which it expires.")
    max_turns: int


class OpenedEpisode(EpisodeState):
    base_url: str = Field(description="For an OpenAI client.")
    task: TaskContent
    messages: list[Message] = Field(
        description="The task as a chat to begin with: system prompt, prompt and images."
    )

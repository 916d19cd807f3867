"""Episodes as external agents see them."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from rollbook.api.limits import MAX_WAIT_SECONDS
from rollbook.api.task_bodies import Body, TaskContent
from rollbook_core.types import Message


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

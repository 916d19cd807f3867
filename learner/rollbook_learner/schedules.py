"""Values that change over a run. Each is a function of the step, so a resume needs no state."""

import math
from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from rollbook_core.config import Section
from rollbook_learner.settings import LearnerSettings


class Schedule(Section):
    """Falls from `max` at the first step to `min` at the last, and stays there."""

    schedule: Literal["linear", "cosine", "exponential"]
    max: float = Field(ge=0)
    min: float = Field(ge=0)
    steps: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _falls(self) -> Self:
        if self.min > self.max:
            raise ValueError("a schedule falls, so min may not exceed max.")
        return self

    def at(self, done: int, max_steps: int) -> float:
        steps = self.steps or max_steps
        progress = min(done / (steps - 1), 1) if steps > 1 else 1
        if progress == 1:
            return self.min
        if self.schedule == "linear":
            return self.max - (self.max - self.min) * progress
        if self.schedule == "cosine":
            return self.min + (self.max - self.min) * (1 + math.cos(math.pi * progress)) / 2
        if self.max == 0:
            return 0.0
        return max(self.min, self.max * math.pow(max(self.min, 1e-9) / self.max, progress))


def _form(value: object) -> str:
    if isinstance(value, dict | Schedule):
        return "<schedule>"
    return "<list>" if isinstance(value, list) else "<number>"


_Number = Annotated[float, Field(ge=0)]
_Forms = Annotated[_Number, Tag("<number>")] | Annotated[Schedule, Tag("<schedule>")]
Coefficient = Annotated[
    _Forms,
    Discriminator(
        _form, custom_error_type="form", custom_error_message="Expected a number or a schedule"
    ),
]
ByEpoch = Annotated[
    _Forms | Annotated[list[_Number], Field(min_length=1), Tag("<list>")], Discriminator(_form)
]


def value_at(value: float | Schedule | list[float], done: int, steps: int, epoch: int = 0) -> float:
    """Return a coefficient for the step after `done`. A list has an entry for each epoch."""
    if isinstance(value, list):
        return value[min(epoch, len(value) - 1)]
    return value.at(done, steps) if isinstance(value, Schedule) else value


def extremes(value: float | Schedule | list[float]) -> tuple[float, float]:
    if isinstance(value, Schedule):
        return value.min, value.max
    return (min(value), max(value)) if isinstance(value, list) else (value, value)


def learning_rate(settings: LearnerSettings, done: int) -> float:
    """Return the rate of the step after `done`. It is never 0, which would waste a step."""
    if done < settings.warmup_steps:
        return settings.learning_rate * (done + 1) / settings.warmup_steps
    progress = (done - settings.warmup_steps) / (settings.max_steps - settings.warmup_steps)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return settings.learning_rate * factors[settings.lr_scheduler_type]

"""Which workers a job starts, and when it replaces them."""

from typing import Literal

from pydantic import Field

from rollbook_core.settings import Section


class SupervisionSettings(Section):
    joined_roles: list[Literal["sampler", "rewarder"]] = Field(
        [], description="Workers that this job leaves to others, started by `rollbook join`."
    )
    max_restarts: int = Field(
        10, ge=0, description="Times that a worker is replaced while the run gets no further."
    )
    frozen_seconds: float = Field(
        60, ge=1, description="A worker that does not answer for this long is replaced."
    )

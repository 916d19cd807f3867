"""The `rewards` list and the `rewarder` section of the config."""

from typing import Any

from pydantic import Field, model_validator

from rollbook_core.settings import Section


class RewardSettings(Section):
    name: str = Field(description="A built-in reward, `file.py:function` or `module:function`.")
    weight: float = Field(1.0, description="Its factor in the sum.")

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class RewarderSettings(Section):
    replicas: int = Field(1, ge=1, description="Rewarder actors.")

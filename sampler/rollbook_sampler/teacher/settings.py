"""The `teacher` section of the config, and a teacher as the driver has pinned it."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, SecretStr, model_validator

from rollbook_core.models.settings import ModelSettings
from rollbook_core.net.chat_api.settings import SecretSection
from rollbook_sampler.engines.vllm import VllmOptions

ENGINE_OPTIONS = ("engine", *VllmOptions.model_fields)
SERVER_OPTIONS = ("api_key", "timeout")


class TeacherSettings(VllmOptions, SecretSection):
    replicas: int = Field(1, ge=1, description="Teacher processes, each with all the teachers.")
    engine: Literal["auto", "transformers", "vllm"] = Field(
        "auto", description="`auto` is vLLM on a GPU of its own, if it is installed."
    )
    api_key: SecretStr | None = Field(None, description="The key of a teacher's server.")
    timeout: float = Field(300, gt=0, description="Seconds that a server has for one row.")
    max_failure_rate: float = Field(
        0.5, ge=0, le=1, description="Stop if more of the last 64 rollouts got no score."
    )

    @model_validator(mode="after")
    def _only_its_engines_options(self) -> Self:
        if self.engine == "transformers":
            self.refuse_idle(VllmOptions.model_fields, "engine is vllm")
        return self


@dataclass(frozen=True)
class PinnedTeacher:
    model: ModelSettings | str  # or the URL of a server, with the model's name after a #
    version: str
    context_length: int | None
    vocabulary_size: int | None = None
    weight_bytes: int = 0


def is_url(name: str | None) -> bool:
    return name is not None and name.lower().startswith(("http://", "https://"))

"""The `browse_agent` of an agent config file."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from rollbook_core.net.chat_api.agent_config import agent_settings, read_agent
from rollbook_core.net.chat_api.settings import ChatSettings


class BrowseSettings(ChatSettings):
    status: bool = Field(True, description="Summarise long pages. If false they are only cut.")
    max_retries: int = Field(3, ge=1, description="Attempts with each model.")
    retry_delay: float = Field(2, ge=0, description="Seconds before the second attempt.")
    timeout: float = Field(100, gt=0, description="Seconds for a reply.")
    min_prompt_length: int = Field(2000, ge=0, description="Longer results are summarised.")
    max_prompt_length: int = Field(60_000, ge=1, description="Tokens kept of a result or history.")
    browse_tools: list[str] = Field(["fetch_url", "visit"], description="Tools that return pages.")
    default_purpose: dict[str, str] = Field({}, description="By tool, for calls that give none.")
    tokenizer_path: str | None = Field(
        None, min_length=1, description="Counts tokens: a folder or hub id. Unset: the policy's."
    )
    enable_logging: bool = Field(False, description="Log each summary.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.status and self.min_prompt_length >= self.max_prompt_length:
            raise ValueError("min_prompt_length must be below max_prompt_length.")
        if idle := [tool for tool in self.default_purpose if tool not in self.browse_tools]:
            raise ValueError(f"default_purpose.{idle[0]} has no effect: it is not in browse_tools.")
        return self


def read_browse_agent(path: str | Path) -> BrowseSettings:
    where = f"sampler.agent_config_path: {path}"
    agent = read_agent(path, "browse_agent", where)
    return agent_settings(BrowseSettings, agent, "browse_agent", where)

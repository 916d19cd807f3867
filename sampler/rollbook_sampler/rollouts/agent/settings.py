"""The keys of the `sampler` section that shape multi-turn rollouts."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from rollbook_core.plugins.loading import is_plugin
from rollbook_sampler.tool_parsers import FormatName
from rollbook_sampler.tools.settings import ToolSettings

_USUAL_TURNS = 25
_OF_THE_LOOP = (
    *("end_on_plain_reply", "repetition_early_stop_times", "new_context", "context_margin"),
    *("agent_config_path", "environment"),
)


class EpisodeSettings(ToolSettings):
    environment: str | None = Field(
        None, description="Your own environment: `file.py:Class` or `module:Class`."
    )
    outside_agents: bool = Field(
        False, description="Other programs play the episodes, through `rollbook serve`."
    )
    episode_timeout: float = Field(
        600,
        gt=0,
        description="Seconds of an outside agent's silence after which its episode expires.",
    )
    max_turns: int | None = Field(
        None, ge=1, description="Replies in an episode. Unset: 25, if rollouts are episodes."
    )
    tool_call_parser: FormatName | None = Field(
        None, description="How calls are written. Unset: as the chat template does, else `qwen25`."
    )
    end_on_plain_reply: bool = Field(
        False, description="A reply with no call is the answer, with or without tags."
    )
    repetition_early_stop_times: int = Field(
        -1, description="End the episode at this many equal replies; 0 or less: never."
    )
    enable_repetition_compress: bool = Field(
        False, description="Reset the context then, instead of ending."
    )
    new_context: Literal["disabled", "discard_all_tools", "discard_all"] = Field(
        "disabled", description="How a full context is reset; `disabled` ends the episode."
    )
    context_margin: int | None = Field(
        None,
        ge=0,
        description="A context is full this far below `max_prompt_tokens`. "
        "Unset: 1024, or a quarter of the limit if that is less.",
    )
    agent_config_path: str | None = Field(
        None, description="A YAML file whose `browse_agent` summarises pages and contexts."
    )

    @property
    def is_multi_turn(self) -> bool:
        has_others = self.has_tools or self.environment or self.outside_agents
        return bool(has_others or (self.max_turns or 1) > 1)

    @property
    def turns(self) -> int:
        return self.max_turns or _USUAL_TURNS

    @field_validator("environment")
    @classmethod
    def _environment_names_a_class(cls, name: str | None) -> str | None:
        if name is not None and not is_plugin(name):
            raise ValueError(f"{name} must be file.py:Class or module:Class")
        return name

    @model_validator(mode="after")
    def _episode_options_act(self) -> Self:
        self.refuse_idle_tool_options(has_environment=bool(self.environment))
        if self.outside_agents:
            self.refuse_idle(_OF_THE_LOOP, "outside_agents is false: an agent runs its own loop")
            if self.has_tools:
                raise ValueError("outside_agents bring their own tools. Remove those named here.")
        else:
            self.refuse_idle(["episode_timeout"], "outside_agents is true")
        if not self.is_multi_turn:
            own = EpisodeSettings.model_fields.keys() - ToolSettings.model_fields.keys()
            unless = "there are tools or an environment, or max_turns is above 1"
            self.refuse_idle(sorted(own - {"max_turns"}), unless)
        if not (self.has_tools or self.environment or self.outside_agents):
            self.refuse_idle(["tool_call_parser", "end_on_plain_reply"], "there are tools")
        if self.repetition_early_stop_times == 1:
            raise ValueError("repetition_early_stop_times counts the reply itself, so 1 ends all.")
        if self.repetition_early_stop_times <= 0 or self.new_context == "disabled":
            unless = "repetition_early_stop_times and new_context are set"
            self.refuse_idle(["enable_repetition_compress"], unless)
        if self.new_context == "discard_all" and not self.agent_config_path:
            raise ValueError("new_context: discard_all needs agent_config_path, for its summaries.")
        if not (self.has_tools or self.environment or self.new_context == "discard_all"):
            self.refuse_idle(["agent_config_path"], "there are tools or new_context is discard_all")
        return self

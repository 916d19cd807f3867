"""The keys of the `sampler` section that shape multi-turn rollouts."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from rollbook_core.plugins.loading import is_plugin
from rollbook_sampler.environments.names import is_named, parse_environment
from rollbook_sampler.tool_parsers import FormatName
from rollbook_sampler.tools.settings import ToolSettings, Variant

_DEFAULT_MAX_TURNS = 25


class EpisodeSettings(ToolSettings):
    environment: str | None = Field(
        None,
        description="`file.py:Class`, `module:Class`, or [one by name](environments.md): "
        "`textarena:GAME`, `gymnasium:ID` or `openenv:URL`.",
    )
    outside_agents: bool = Field(
        False, description="Other programs play the episodes, through `rollbook serve`."
    )
    episode_timeout: float = Field(
        600,
        gt=0,
        description="Seconds of an external agent's silence after which its episode expires.",
    )
    max_turns: int | None = Field(
        None, ge=1, description="Replies in an episode. Unset: 25, if rollouts are episodes."
    )
    tool_call_parser: FormatName | None = Field(
        None, description="How calls are written. Unset: in the model's own format."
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
        is_agentic = self.has_tools or bool(self.environment) or self.outside_agents
        return is_agentic or (self.max_turns or 1) > 1

    @property
    def turns(self) -> int:
        return self.max_turns or _DEFAULT_MAX_TURNS

    @field_validator("environment")
    @classmethod
    def _environment_has_a_known_form(cls, name: str | None) -> str | None:
        if name is not None and is_named(name):
            parse_environment(name)
        elif name is not None and name.startswith(("http://", "https://", "ws://", "wss://")):
            raise ValueError("name an OpenEnv server as in openenv:http://127.0.0.1:8000")
        elif name is not None and not is_plugin(name):
            raise ValueError(
                f"{name} must be file.py:Class or module:Class, or else textarena:GAME, "
                "gymnasium:ID or openenv:URL"
            )
        return name

    @model_validator(mode="after")
    def _each_option_is_read(self) -> Self:
        self.refuse_unread(self.any_tool(has_environment=bool(self.environment)))
        self.refuse_unread(self._agent_loop(), self._external_agents())
        self._refuse_unread_by_a_named_environment()
        can_call = self.has_tools or bool(self.environment)
        tool_calls = Variant(
            can_call or self.outside_agents,
            reads=("tool_call_parser", "end_on_plain_reply"),
            needs="there are tools",
        )
        resets_on_repetition = Variant(
            self.repetition_early_stop_times > 0 and self.new_context != "disabled",
            reads=("enable_repetition_compress",),
            needs="repetition_early_stop_times and new_context are set",
        )
        summaries = Variant(
            can_call or self.new_context == "discard_all",
            reads=("agent_config_path",),
            needs="there are tools or new_context is discard_all",
        )
        self.refuse_unread(tool_calls, resets_on_repetition, summaries)
        return self

    @model_validator(mode="after")
    def _episode_options_agree(self) -> Self:
        if self.outside_agents and self.has_tools:
            raise ValueError("outside_agents bring their own tools. Remove those named here.")
        if self.repetition_early_stop_times == 1:
            raise ValueError("repetition_early_stop_times counts the reply itself, so 1 ends all.")
        if self.new_context == "discard_all" and not self.agent_config_path:
            raise ValueError("new_context: discard_all needs agent_config_path, for its summaries.")
        return self

    def _refuse_unread_by_a_named_environment(self) -> None:
        if self.has_tools or not is_named(name := self.environment or ""):
            return
        self.refuse_idle(["tool_connections"], "there are tools besides the environment's")
        if not name.startswith("openenv:"):
            self.refuse_idle(["deny_arguments", "max_tool_result_chars"], "there are tools")

    def _agent_loop(self) -> Variant:
        if self.outside_agents:
            needs = "outside_agents is false: an agent runs its own loop"
        else:
            needs = "there are tools or an environment, or max_turns is above 1"
        return Variant(
            self.is_multi_turn and not self.outside_agents,
            reads=(
                "environment",
                "tool_call_parser",
                "end_on_plain_reply",
                "repetition_early_stop_times",
                "enable_repetition_compress",
                "new_context",
                "context_margin",
                "agent_config_path",
            ),
            needs=needs,
        )

    def _external_agents(self) -> Variant:
        return Variant(
            self.outside_agents,
            reads=("episode_timeout", "tool_call_parser"),
            needs="outside_agents is true",
        )

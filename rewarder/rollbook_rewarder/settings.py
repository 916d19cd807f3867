"""The `rewards` list and the `rewarder` section of the config.

Which of these options a reward may have, its kind declares. See `registry`.
"""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, SecretStr, model_validator

from rollbook_core.config import Section
from rollbook_core.net.chat_api.settings import ChatSettings, SecretSection
from rollbook_core.sandbox import SandboxSettings


class JudgeSettings(ChatSettings):
    timeout: float | None = Field(
        None, gt=0, description="Seconds for a reply. Unset: 20 for a grade, else 60."
    )
    cache_size: int = Field(100_000, ge=0, description="Verdicts that each replica remembers.")
    show_pictures: bool = Field(
        True, description="Send a task's images and video frames. False judges from its text alone."
    )


class RewardModelSettings(Section):
    name: str = Field(min_length=1, description="A one-label sequence classifier: id or folder.")
    revision: str | None = Field(None, description="A branch, tag or commit of a hub model.")
    trust_remote_code: bool = Field(False, description="Run the model's own Python code.")
    torch_dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Compute precision. `auto` is bfloat16 on a GPU, else float32."
    )
    max_length: int | None = Field(
        None, ge=8, description="A longer text gets no score. Unset: the model's context."
    )
    batch_size: int = Field(8, ge=1, description="Texts in a forward pass.")

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value


class RewardSettings(SecretSection):
    name: str = Field(description="A built-in reward, `file.py:function` or `module:function`.")
    weight: float = Field(
        1.0, description="Its factor in the sum. 0 only logs it, as built-in metrics do by default."
    )
    label: str | None = Field(None, min_length=1, description="Its name in scores and metrics.")
    version: str | None = Field(
        None, min_length=1, description="Stored with each score. Unset: derived from what it runs."
    )
    timeout: float | None = Field(
        None,
        gt=0,
        description="Seconds until a call's process is killed. Unset: 10 for `math`, "
        "`reasoning_gym` and each test of `unit_tests`, 60 for your function, 300 for "
        "`reward_model`.",
    )
    options: dict[str, object] = Field({}, description="Keyword arguments for your function.")
    secrets: dict[str, SecretStr] = Field({}, description="Likewise, but never stored or shown.")
    conversational: bool | None = Field(
        None, description="Give a TRL-style function messages. Unset: if the prompt is messages."
    )
    judge: JudgeSettings | None = Field(None, description="Its own judge, not `rewarder.judge`.")
    judge_prompt_template: str | None = Field(None, description="Replaces a judge's prompt.")
    model: RewardModelSettings | None = Field(None, description="The model of `reward_model`.")
    partial_credit: bool | None = Field(
        None, description="If true, `unit_tests` gives the share of tests that passed."
    )
    sandbox: SandboxSettings | None = Field(
        None, description="[Where `unit_tests` runs code](code.md#the-sandbox). Unset: bubblewrap."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        from rollbook_rewarder import registry  # which imports this module

        if isinstance(value, str):
            value = {"name": value}
        if isinstance(value, dict) and isinstance(name := value.get("name"), str):
            return {"weight": registry.default_weight(name)} | value
        return value

    @model_validator(mode="after")
    def _options_suit_the_reward(self) -> Self:
        from rollbook_rewarder import registry

        registry.check_entry_options(self)
        if self.name == "reward_model" and self.model is None:
            raise ValueError("reward_model needs `model`, a Hugging Face id or a folder.")
        return self


class RewarderSettings(SecretSection):
    replicas: int = Field(1, ge=1, description="Rewarder processes.")
    max_groups: int = Field(64, ge=1, description="Groups that each replica scores at a time.")
    processes: int = Field(
        2,
        ge=1,
        description="Each replica's, for `math`, for `reasoning_gym` and for each file of yours.",
    )
    max_async_calls: int = Field(
        32, ge=1, description="Calls of an async function that one process runs together."
    )
    max_failure_rate: float = Field(
        0.5, ge=0, le=1, description="Stop if a larger share of recent rewards fail. 1 never stops."
    )
    failure_window: int = Field(32, ge=1, description="How many groups count as recent.")
    pass_thresholds: dict[str, float] = Field(
        {}, description="The least score, by reward, of [a pass](evaluation.md#what-is-a-pass)."
    )
    judge: JudgeSettings | None = Field(None, description="The judge of rewards that name none.")
    agent_config_path: str | None = Field(
        None, description="A YAML file whose `scorer_agent` is that judge."
    )

    def thresholds_by_label(self, rewards: Sequence[RewardSettings]) -> dict[str, float]:
        """A user's function may be named without its file."""
        labels, found = [reward.label or reward.name for reward in rewards], {}
        for name, threshold in self.pass_thresholds.items():
            meant = [each for each in labels if each == name]
            meant = meant or [each for each in labels if each.rpartition(":")[2] == name]
            if len(meant) != 1:
                raise ValueError(
                    f"rewarder.pass_thresholds: {name} must name one of {', '.join(labels)}."
                )
            found[meant[0]] = threshold
        return found

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.judge and self.agent_config_path:
            raise ValueError("judge and agent_config_path both name the judge. Remove one.")
        if self.max_failure_rate == 1:
            self.refuse_idle(["failure_window"], "max_failure_rate is below 1")
        return self

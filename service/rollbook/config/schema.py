"""The config's sections, each owned by its component, and what must hold between them."""

from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import (
    Field,
    PrivateAttr,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from rollbook.config.effects import StoredConfig
from rollbook.config.extension import (
    Extension,
    RunModelSettings,
    RunObjectiveSettings,
    extension_of,
)
from rollbook.config.variables import Template, locate, recorded, remember_secrets
from rollbook_core.config import Section
from rollbook_core.data import source_of
from rollbook_core.data.settings import CLIP_OPTIONS, DataSettings
from rollbook_core.parsing import Key
from rollbook_core.plugins.scripts import BY_VALUE
from rollbook_core.teaching import Teaching
from rollbook_core.types import Split
from rollbook_learner.schedules import extremes
from rollbook_learner.settings import LearnerSettings
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_sampler.settings import SamplerSettings
from rollbook_sampler.teacher.settings import (
    ENGINE_OPTIONS,
    SERVER_OPTIONS,
    TeacherSettings,
    is_url,
)
from rollbook_storage.settings import StoreSettings, redact

RUN_PREFIX = "run:"  # in `model.name` and `data.train`, names another run
_MASKS = ("token_mask", "row_mask", "shift_mask")
# Under any other value, tokens are not drawn from the model's own distribution.
_PLAIN = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_PLAIN |= {"presence_penalty": 0, "frequency_penalty": 0, "outside_agents": False}
_NARROW_CLIP = 0.1  # in bfloat16, sampler and learner differ by up to 0.06 a token
_SHAPE_DEMONSTRATIONS = (
    *("mcp_servers", "mcp_manager_url", "mcp_auth_token", "mcp_server_name", "tools"),
    *("environment", "allow_tools", "deny_tools", "rename_tools", "tool_call_parser"),
    "tool_connections",
)


class RunSettings(Section):
    name: str = Field(
        pattern=r"^\w[\w .+=-]*$",
        max_length=100,
        description="Its name in the store. Default: the config file's name.",
    )
    dir: str | None = Field(
        None, min_length=1, description="Holds the embedded store. Default: `runs/NAME`."
    )
    seed: int = Field(
        0, ge=0, lt=2**63, description="For task order, sampling and adapter weights."
    )
    parent: str | None = Field(
        None, min_length=1, description="Start as a branch of the run with this name or folder."
    )
    parent_step: int | None = Field(
        None, ge=0, lt=2**31, description="The kept step of `parent` to go on from."
    )
    report_to: list[Literal["tensorboard", "wandb"]] = Field(
        [], description="Also send step metrics to these."
    )
    log_completions: bool = Field(True, description="Print a completion about once a minute.")
    joined_roles: list[Literal["sampler", "rewarder", "teacher"]] = Field(
        [], description="Workers that this job leaves to others, started by `rollbook join`."
    )
    max_restarts: int = Field(
        10, ge=0, description="Times that a worker is replaced while the run gets no further."
    )
    frozen_seconds: float = Field(
        60, ge=1, description="A worker that does not answer for this long is replaced."
    )

    @model_validator(mode="after")
    def _names_a_whole_origin(self) -> Self:
        if (self.parent is None) != (self.parent_step is None):
            raise ValueError("parent and parent_step go together. Set both, or neither.")
        return self

    @property
    def folder(self) -> Path:
        return Path(self.dir or f"runs/{self.name}").expanduser().absolute()


class RunDataSettings(DataSettings):
    train: str = Field(
        "",
        description="Task files, a mixture YAML, `hf:OWNER/NAME` or `builtin:NAME`. "
        "Required, unless `wait_for_tasks` is true.",
    )
    wait_for_tasks: bool = Field(
        False, description="With no task left, wait for more over the API instead of finishing."
    )
    skip_flat_after: int | None = Field(
        None, ge=1, description="Stop drawing a task after this many flat groups in a row."
    )
    where: str | None = Field(
        None, description="With `train: run:NAME`, an SQL condition on its `trajectories`."
    )

    @field_validator("train", mode="before")
    @classmethod
    def _null_is_unset(cls, value: object) -> object:
        return "" if value is None else value

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not self.train:
            if not self.wait_for_tasks:
                raise ValueError("train is required.")
            unless = "train is set: a posted task is sampled once, in order of priority"
            self.refuse_idle(["shuffle", "order_by", "epochs", "val_split_ratio"], unless)
            self.refuse_idle(["skip_flat_after"], unless)
        if self.epochs and self.epochs <= (self.skip_flat_after or 0):
            self.refuse_idle(["skip_flat_after"], "epochs is larger, or unset")
        return self


class WarmStartSettings(Section):
    train: str = Field(min_length=1, description="Conversations to imitate before RL begins.")
    max_steps: int = Field(10, ge=1, description="Supervised steps.")
    groups_per_step: int = Field(8, ge=1, description="Conversations in a step.")
    learning_rate: float | None = Field(None, gt=0, description="Unset: the learner's.")


class Config(Section):
    run: RunSettings
    model: RunModelSettings
    data: RunDataSettings
    store: StoreSettings = StoreSettings()
    sampler: SamplerSettings = SamplerSettings()
    rewards: list[RewardSettings] = []  # noqa: RUF012 - Pydantic copies it
    rewarder: RewarderSettings = RewarderSettings()
    teacher: TeacherSettings = TeacherSettings()
    objective: RunObjectiveSettings = RunObjectiveSettings()
    learner: LearnerSettings = LearnerSettings()
    warm_start: WarmStartSettings | None = None
    _templates: dict[Key, Template] = PrivateAttr({})  # where they were written
    _located: dict[Key, Template] = PrivateAttr({})  # and where validation put them
    _arguments: list[str] | None = PrivateAttr(None)

    @property
    def arguments(self) -> list[str] | None:
        """The config's file and its overrides, without secrets, if a command could give them."""
        return self._arguments

    @property
    def samples(self) -> bool:
        return self.sampler.enable_sampling

    @property
    def plays_episodes(self) -> bool:
        return self.samples and (self.sampler.is_multi_turn or self.sampler.outside_agents)

    @property
    def evaluates(self) -> bool:
        return source_of(self.data, "eval") is not None

    @property
    def trains_on_stored(self) -> bool:
        return self.data.train.startswith(RUN_PREFIX)

    @property
    def rewards_from_python(self) -> list[str]:
        """The labels of those that only the calling program has."""
        return [each.label or each.name for each in self.rewards if each.name.startswith(BY_VALUE)]

    @property
    def teaching(self) -> Teaching | None:
        return self.objective.algorithm.teaching()

    @property
    def extension(self) -> Extension | None:
        return extension_of(dict(self.model))

    def data_for(self, split: Split) -> DataSettings:
        """Return how a split is read. A warm start, which never samples, has its own file."""
        if self.warm_start and not self.samples and split == "train":
            shown = self.data.model_dump(include={"coordinate_frame", *CLIP_OPTIONS})
            return DataSettings(train=self.warm_start.train, **shown)
        return self.data

    def written_with(self, templates: dict[Key, Template]) -> Self:
        """Note which values came from the environment."""
        self._templates = templates
        self._located = locate(templates, self.model_dump(mode="json"))
        self.hide_secrets()
        return self

    def started_with(self, arguments: list[str]) -> Self:
        self._arguments = arguments
        return self

    def hide_secrets(self) -> None:
        """Keep them out of this process's errors and logs. A worker calls this as it starts."""
        remember_secrets(self.model_dump(), self._templates)

    def for_the_record(self) -> StoredConfig:
        """Return the config as it is stored: whole, with `${NAME}` as written and keys masked."""
        values = self.model_dump(mode="json")
        for key in ("database_url", "blob_url"):
            values["store"][key] = values["store"][key] and redact(values["store"][key])
        if self.store.blob_url and "://" not in self.store.blob_url:
            values["store"]["blob_url"] = str(Path(self.store.blob_url).expanduser().absolute())
        values["run"]["dir"] = str(self.run.folder)
        return self.as_recorded(values)

    def as_recorded(self, stored: StoredConfig) -> StoredConfig:
        """Mask a stored config as this one is masked, so that the two can be compared and shown.

        Runs from before masking hold the values of variables, and keys among a reward's options.
        No migration can mask those, as only this config knows which values came from variables.
        """
        masked: StoredConfig = recorded(stored, self._located)
        return masked

    def identity_as_recorded(self, identity: StoredConfig) -> StoredConfig:
        """Likewise for a stored identity, in which these are the settings that hold text."""
        masked = dict(identity)
        for key in ("data.system_prompt", "data.coordinate_frame", "model.lora_target_modules"):
            if key in identity:
                section, name = key.split(".")
                masked[key] = self.as_recorded({section: {name: identity[key]}})[section][name]
        return masked

    @field_validator("rewards", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str | dict) else value

    @field_validator("objective")
    @classmethod
    def _rounding_clips_nothing(
        cls, objective: RunObjectiveSettings, info: ValidationInfo
    ) -> RunObjectiveSettings:
        """In a synchronous run the two proximal policies are one, but for rounding."""
        sampler = info.data.get("sampler")
        is_synchronous = sampler and sampler.enable_sampling and sampler.max_staleness == 0
        is_narrow = extremes(objective.epsilon)[0] < _NARROW_CLIP
        if is_synchronous and is_narrow and "proximal" not in objective.model_fields_set:
            return objective.model_copy(update={"proximal": "recompute"})
        return objective

    @field_validator("objective", mode="wrap")
    @classmethod
    def _weighs_only_rewards_that_it_has(
        cls, value: object, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> RunObjectiveSettings:
        objective: RunObjectiveSettings = validate(value)
        given = objective.model_dump(exclude_unset=True)
        is_alone = "sampler" in info.data and info.data["sampler"].num_generations == 1
        if (info.data.get("rewards") == [] or is_alone) and objective.algorithm.teaching():
            objective = validate({"reward_weight": 0} | given)
        return objective

    @model_validator(mode="after")
    def _sections_fit_together(self) -> Self:
        self._check_teachers()
        self._check_credit()
        self._check_source()
        self._check_groups()
        self._check_replay()
        self._check_updates()
        self._check_episodes()
        if (self.samples or self.evaluates) and not (self.rewards or self.teaching):
            raise ValueError("rewards is empty. Name at least one, as in `rewards: [last_number]`.")
        if not self.samples and not self.evaluates:
            self._idle("run", ["joined_roles"], "the run samples or evaluates")
        if self.warm_start:
            self._idle("run", ["joined_roles"], "warm_start is unset, as no job can join that")
        if not self.evaluates:
            self._idle("learner", ["eval_steps", "eval_on_start", "save_best"], "data.eval is set")
            self._idle("sampler", ["eval_temperature", "num_generations_eval"], "data.eval is set")
            self._idle("rewarder", ["pass_thresholds"], "data.eval is set")
        self.rewarder.thresholds_by_label(self.rewards)
        return self

    def _check_teachers(self) -> None:
        if (teaching := self.teaching) is None:
            self._idle("teacher", list(TeacherSettings.model_fields), "objective.loss is OPD")
            if "teacher" in self.run.joined_roles:
                self._idle("run", ["joined_roles"], "objective.loss is OPD, for `teacher`")
            return
        if not self.samples:
            raise ValueError(
                f"{self.objective.loss} trains on its own samples. Set sampler.enable_sampling."
            )
        if not self.rewards:
            if self.objective.algorithm.reads_rewards:
                raise ValueError("objective.reward_weight is above 0, but rewards is empty.")
            of_episodes = {"max_failure_rate", "failure_window"} if self.plays_episodes else set()
            others = RewarderSettings.model_fields.keys() - of_episodes
            self._idle("rewarder", sorted(others), "there are rewards")
            self._idle("learner", ["save_best"], "there are rewards")
        if not any(map(is_url, teaching.models.values())):
            self._idle("teacher", list(SERVER_OPTIONS), "a teacher is a server's URL")
        if all(map(is_url, teaching.models.values())):
            self._idle("teacher", list(ENGINE_OPTIONS), "a teacher is a model, and not a URL")
        if self.sampler.outside_agents:
            self._idle("objective", ["teacher_hint"], "sampler.outside_agents is false")
        masks = [key for key in _MASKS if getattr(self.objective, key)]
        shaping = [key for key, plain in _PLAIN.items() if getattr(self.sampler, key) != plain]
        if masks and shaping:
            raise ValueError(
                f"objective.{masks[0]} would take the effect of sampler.{shaping[0]} for a drift, "
                f"as {self.objective.loss} works with the plain distribution. Remove one of them."
            )

    def _check_credit(self) -> None:
        """Copied rollouts come with their rewards, but not with the terms of those."""
        if not self.plays_episodes:
            self._idle("objective", ["turn_credit"], "the run samples episodes")
        if not self.samples or sum(bool(reward.weight) for reward in self.rewards) < 2:
            unless = "the run samples, and two rewards have a weight"
            self._idle("objective", ["multi_objective_aggregation"], unless)

    def _check_source(self) -> None:
        objective = self.objective
        if self.samples and self.trains_on_stored:
            raise ValueError("data.train names a run, so set sampler.enable_sampling to false.")
        if not self.trains_on_stored:
            self._idle("data", ["where"], "data.train is run:NAME")
        else:
            self._idle("data", ["val_split_ratio", "order_by"], "data.train is a task file")
            if not self.evaluates:
                others = DataSettings.model_fields.keys() - {"train", "shuffle", "epochs"}
                self._idle("data", sorted(others), "data.train is a task file or data.eval is set")
        if self.samples:
            return
        if objective.algorithm.trains_on_pairs:
            raise ValueError(
                f"{objective.loss} samples its pairs: sampler.enable_sampling is false."
            )
        if objective.algorithm.reads_rewards and not self.trains_on_stored:
            raise ValueError(
                "With sampling off, a task file has no rewards to compare. Set objective.loss to "
                "CrossEntropy with no advantage filter, or data.train to run:NAME."
            )
        unless = "sampler.enable_sampling is true"
        self._idle("objective", ["max_trained_count"], f"{unless} (data.epochs repeats the data)")
        self._idle("objective", ["resample_error_records", "out_of_date_decay"], unless)
        self._idle("sampler", ["num_generations", "max_staleness", "update_in_flight"], unless)
        self._idle("learner", ["max_replaced_groups"], unless)
        self._idle("data", ["wait_for_tasks", "skip_flat_after"], unless)
        self._idle("sampler", ["remove_experience"], unless)
        self._idle("model", ["routing_replay"], unless)
        if self.warm_start:
            raise ValueError(f"warm_start comes before RL, so it has no effect unless {unless}.")
        if not self.evaluates:
            # Conversations to imitate are shown the tools, and written in their format.
            shown = () if self.trains_on_stored else _SHAPE_DEMONSTRATIONS
            others = SamplerSettings.model_fields.keys() - {"enable_sampling", *shown}
            self._idle("sampler", sorted(others), f"{unless} or data.eval is set")

    def _check_groups(self) -> None:
        size, objective = self.sampler.num_generations, self.objective
        if any(reward.name == "pairwise" for reward in self.rewards):
            self._idle("objective", ["missing_eos_penalty"], "scores rank the pair, not a judge")
        if objective.algorithm.trains_on_pairs and size != 2:
            self._idle("sampler", ["num_generations"], "the loss trains on groups, not pairs")
        if self.samples and size == 1 and objective.algorithm.reads_rewards:
            other = " To learn from the teacher alone, set objective.reward_weight to 0."
            raise ValueError(
                "sampler.num_generations must be at least 2: advantages compare them."
                + (other if self.teaching else "")
            )
        if not objective.algorithm.reads_rewards:
            self._idle("data", ["skip_flat_after"], "the objective compares rewards")
        most = self.sampler.max_concurrent_rollouts
        if self.samples and most and most < (2 if objective.algorithm.trains_on_pairs else size):
            raise ValueError("sampler.max_concurrent_rollouts must hold at least one whole group.")

    def _check_replay(self) -> None:
        objective, staleness = self.objective, self.sampler.max_staleness
        needed = (objective.max_trained_count - 1) * objective.retrained_interval
        if needed > staleness:
            raise ValueError(
                f"objective.max_trained_count = {objective.max_trained_count} reuses a group "
                f"{needed} steps after its first use, so sampler.max_staleness must be at least "
                f"{needed}, not {staleness}."
            )
        if staleness == 0:
            self._idle("objective", ["out_of_date_decay"], "sampler.max_staleness is above 0")
            self._idle("sampler", ["update_in_flight"], "sampler.max_staleness is above 0")

    def _check_updates(self) -> None:
        learner = self.learner
        if learner.mini_batches > learner.groups_per_step:
            raise ValueError("learner.mini_batches cannot exceed learner.groups_per_step.")
        on_policy = self.samples and self.sampler.max_staleness == 0
        if (on_policy or self.objective.proximal == "recompute") and learner.updates_per_step == 1:
            self._idle(
                "objective",
                ["beta1", "beta2"],
                "a ratio can leave 1, which on-policy or under proximal: recompute needs "
                "learner.mini_batches or learner.num_iterations above 1",
            )

    def _check_episodes(self) -> None:
        is_paid = self.sampler.environment or self.sampler.outside_agents
        if not is_paid and any(r.name == "environment" for r in self.rewards):
            raise ValueError(
                "rewards has `environment`, but sampler.environment is not set, "
                "nor sampler.outside_agents."
            )
        if self.objective.algorithm.trains_on_pairs and self.sampler.new_context != "disabled":
            raise ValueError(
                f"sampler.new_context splits an episode into rows, and {self.objective.loss} "
                "compares whole sequences. Remove it, or choose another objective.loss."
            )
        if self.objective.algorithm.trains_on_pairs:
            self._idle(
                "sampler",
                ["history_tools", "outside_agents"],
                "the loss trains on groups, not pairs",
            )

    def _idle(self, section: str, keys: list[str], unless: str) -> None:
        getattr(self, section).refuse_idle(keys, unless, prefix=f"{section}.")


SECTIONS: dict[str, type[Section]] = {
    name: settings
    for name, field in Config.model_fields.items()
    for settings in (field.annotation, *get_args(field.annotation))
    if isinstance(settings, type) and issubclass(settings, Section)
}

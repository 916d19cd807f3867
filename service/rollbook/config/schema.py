"""The config's sections, each owned by its component, and the form in which it is stored."""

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

from rollbook.config.combinations import check_combinations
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
from rollbook_sampler.teacher.settings import TeacherSettings
from rollbook_storage.settings import StoreSettings, redact

RUN_PREFIX = "run:"  # in `model.name` and `data.train`, names another run
_NARROW_CLIP = 0.1  # in bfloat16, sampler and learner differ by up to 0.06 a token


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
        description="Task files, a mixture YAML, `hf:OWNER/NAME`, `builtin:NAME` or "
        "`reasoning-gym:NAME`. Required, unless `wait_for_tasks` is true.",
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
        check_combinations(self)
        return self


SECTIONS: dict[str, type[Section]] = {
    name: settings
    for name, field in Config.model_fields.items()
    for settings in (field.annotation, *get_args(field.annotation))
    if isinstance(settings, type) and issubclass(settings, Section)
}

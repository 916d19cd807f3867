"""The values of `learner.strategy`, and what each one needs.

To add one, subclass `ShardedEngine`, describe it here, and allow its name in `LayoutSettings`. The
driver reads this table, so an engine's module is imported only when a rank asks for it.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from rollbook_learner.engines.deepspeed_config import users_config

if TYPE_CHECKING:
    from rollbook_learner.engines.sharded import ShardedEngine
    from rollbook_learner.settings import LearnerSettings

ZERO_OPTIONS = ("zero_stage", "offload_optimizer", "offload_param")


class Strategy(ABC):
    title: str
    package: str | None = None  # an optional dependency that it needs
    options: tuple[str, ...] = ()  # keys of `learner` that act only under it
    can_split_model = False  # by tensor, pipeline, expert or context parallelism
    runs_on_one_rank = False  # otherwise a single rank uses the local engine

    @abstractmethod
    def engine_class(self) -> "type[ShardedEngine]": ...

    def zero_config(self, settings: "LearnerSettings") -> dict[str, Any]:
        """Return its ZeRO settings, if it has any. Raise ConfigError if they are wrong."""
        return {}


class Fsdp(Strategy):
    title, can_split_model = "FSDP", True

    def engine_class(self) -> "type[ShardedEngine]":
        from rollbook_learner.engines.fsdp import FsdpEngine

        return FsdpEngine


class DeepSpeed(Strategy):
    title, package, runs_on_one_rank = "DeepSpeed", "deepspeed", True
    options = (*ZERO_OPTIONS, "deepspeed")

    def engine_class(self) -> "type[ShardedEngine]":
        from rollbook_learner.engines.deepspeed import DeepSpeedEngine

        return DeepSpeedEngine

    def zero_config(self, settings: "LearnerSettings") -> dict[str, Any]:
        return users_config(settings)["zero_optimization"]


STRATEGIES: dict[str, Strategy] = {"fsdp": Fsdp(), "deepspeed": DeepSpeed()}

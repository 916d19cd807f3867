"""What a learner is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollbook_core.models.settings import ModelSettings
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TaskOrder
from rollbook_storage.runs.turns import TurnTimes
from rollbook_storage.weights.keeping import Retention


@dataclass(frozen=True)
class LearnerJob:
    model: ModelSettings
    objective: ObjectiveSettings
    settings: LearnerSettings
    retention: Retention
    seed: int
    order: TaskOrder
    staleness_budget: StalenessBudget
    group_size: int
    frozen_models: Mapping[str, ModelSettings] = field(default_factory=dict)
    eval_dataset_ids: tuple[int, ...] = ()
    offline_dataset_id: int | None = None  # set: train on these stored groups, with sampling off
    has_samplers: bool = True
    template_kwargs: Mapping[str, Any] | None = None
    trainer_class: type[Trainer] = Trainer
    turn_times: TurnTimes | None = None  # set if it takes turns with samplers on a GPU
    reward_weights: Mapping[str, float] = field(default_factory=dict)  # by label

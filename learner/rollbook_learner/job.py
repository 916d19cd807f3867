"""What a learner is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollbook_core.settings import ModelSettings
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.settings import LearnerSettings
from rollbook_storage.pacing import Pace
from rollbook_storage.tasks import TaskOrder


@dataclass(frozen=True)
class LearnerJob:
    model: ModelSettings
    objective: ObjectiveSettings
    settings: LearnerSettings
    seed: int
    order: TaskOrder
    pace: Pace
    group_size: int
    reference: ModelSettings | None = None
    eval_dataset_id: int | None = None
    given_dataset_id: int | None = None  # set: train on these stored groups, with sampling off
    has_samplers: bool = True
    template_kwargs: Mapping[str, Any] | None = None

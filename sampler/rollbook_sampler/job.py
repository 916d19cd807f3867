"""What a sampler is asked to do."""

from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.images import Read
from rollbook_core.teaching import Teaching
from rollbook_core.types import Task, Weights
from rollbook_sampler.agreement import check_weights
from rollbook_sampler.engines import Backend, Engine
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TaskOrder
from rollbook_storage.runs.turns import TurnTimes


@dataclass(frozen=True)
class SamplerJob:
    model: ModelSettings
    settings: SamplerSettings
    seed: int
    order: TaskOrder
    staleness_budget: StalenessBudget | None  # None: held-out tasks only
    system_prompt: str | None = None
    reference: ModelSettings | None = None  # if set, each pair has one rollout from this model
    max_logprob_gap: float | None = None
    fit_media: Callable[[Task], Task] | None = None  # a posted task's pictures, to the model
    template_kwargs: Mapping[str, object] | None = None
    backend: Backend | None = None  # in place of the one that the settings name
    turn_times: TurnTimes | None = None  # set if it takes turns with the learner on a GPU
    teaching: Teaching | None = None  # for the prompts that a teacher is to see
    engines: list[Engine] = field(default_factory=list, init=False)  # those that it has started

    async def start_engine(self, stack: AsyncExitStack, model: ModelSettings, read: Read) -> Engine:
        """Start an engine for the policy or the reference, which closes with `stack`."""
        backend, alone = self.backend or self.settings.backend, self.reference is None
        engine = await backend.start(model_folder(model), model, self.settings, read, alone=alone)
        stack.push_async_callback(engine.close)
        self.engines.append(engine)
        if weights := start_weights(model):
            await engine.update(0, weights)
            await check_weights(engine, 0, weights)
        return engine


def start_weights(model: ModelSettings) -> Weights | None:
    """Return what version 0 adds to the model as named."""
    return Weights("lora", Path(model.adapter)) if model.adapter else None

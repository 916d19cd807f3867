"""GlimpsePrune as the service sees it. The driver imports this, so it imports nothing heavy."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook_core.config import Section
from rollbook_core.data.rows import BadRowError
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.images import Read, no_blobs
from rollbook_core.types import Task
from rollbook_glimpse import checks
from rollbook_glimpse.masks import boxes_of
from rollbook_sampler.engines import Backend, Engine
from rollbook_sampler.settings import SamplerSettings

if TYPE_CHECKING:
    from rollbook_learner.trainer import Trainer


class GlimpseBackend(Backend):
    name, title, options = "transformers", "Transformers", Section

    async def start(
        self,
        folder: Path,
        model: ModelSettings,
        sampler: SamplerSettings,
        read: Read = no_blobs,
        *,
        alone: bool = True,
    ) -> Engine:
        from rollbook_glimpse.sampling.engine import GlimpseEngine

        return GlimpseEngine(folder, model, read=read)


class Glimpse:
    key, weights = "glimpse", "predictor"
    card_opening = "A predictor of the image tokens to keep (GlimpsePrune) for"
    card_usage = "To prune visual tokens, give this folder as `model.glimpse.load_new_modules`."
    backend: Backend = GlimpseBackend()

    check_config = staticmethod(checks.check_config)
    check_against_model = staticmethod(checks.check_against_model)
    check_against_tasks = staticmethod(checks.check_against_tasks)
    fingerprint = staticmethod(checks.predictor_fingerprint)

    def check_posted_task(self, record: Mapping[str, Any], task: Task) -> None:
        boxes_of(task)
        has_answer = isinstance(task.reply, str | int | float) and task.reply != ""
        if record["objective"].get("le_weight") and not has_answer:
            raise BadRowError("objective.le_weight needs an `answer` that is text or a number")

    def trainer_class(self) -> "type[Trainer]":
        from rollbook_glimpse.training.trainer import GlimpseTrainer

        return GlimpseTrainer

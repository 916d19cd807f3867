"""The model being trained, its optimizer and the frozen models, and how they are saved."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.lora import adapters_off
from rollbook_core.models.vision.images import Read, no_blobs
from rollbook_core.weights.shards import SHARDS, Shard, write_shards
from rollbook_learner.checkpoint import (
    OPTIMIZER,
    model_shards,
    optimizer_shards,
    restore_optimizer,
    write_adapter,
    write_config,
)
from rollbook_learner.engines.loading import Loader
from rollbook_learner.engines.local import TrainEngine
from rollbook_learner.parallel.mesh import Ranks
from rollbook_storage.weights.transport import WEIGHTS

if TYPE_CHECKING:
    from rollbook_core.models.settings import ModelSettings
    from rollbook_learner.settings import LearnerSettings


class Policy:
    loader_class = Loader

    def __init__(
        self,
        model: "ModelSettings",
        learner: "LearnerSettings",
        seed: int,
        *,
        frozen_models: "Mapping[str, ModelSettings] | None" = None,
        checkpoint: Path | None = None,
        read: Read = no_blobs,
        ranks: Ranks | None = None,
    ) -> None:
        """Start from the model as named, or from a folder that `save_checkpoint` wrote."""
        self.kind: Literal["full", "lora"] = "lora" if model.use_peft else "full"
        self.ranks = ranks or Ranks()
        self.updates = 0
        self.seconds_held = 0.0  # that updates have waited for `hold_still_until`
        self._readings: list[Future[Any]] = []
        self.settings = model
        torch.manual_seed(seed)
        loader = self.loader_class(learner, self.ranks, read)
        self.engine, self._peft_model = loader.trainable(model, checkpoint and checkpoint / WEIGHTS)
        self.engine.make_optimizer(learner)
        if checkpoint is not None:
            restore_optimizer(self.engine, checkpoint)
        # Under LoRA the starting model is there already, beneath the adapter.
        self._frozen = {
            key: loader.frozen(frozen)
            for key, frozen in (frozen_models or {}).items()
            if frozen.adapter or not (model.use_peft and frozen.name == model.name)
        }
        self._read_files = loader.read_files

    @property
    def lm(self) -> CausalLM:
        return self.engine.lm

    @property
    def parameters(self) -> dict[str, torch.Tensor]:
        return self.engine.parameters

    @property
    def engines(self) -> list[TrainEngine]:
        return [self.engine, *self._frozen.values()]

    def tree_budget(self, wanted: int) -> int:
        return min(engine.lm.tree_budget(wanted) for engine in self.engines)

    def optimizer_step(self, learning_rate: float, max_norm: float | None) -> float:
        """Step along the gradient unless it is not finite, and return its norm."""
        for files in self._read_files:
            files.check()
        self.wait_for_readings()
        self.updates += 1  # first, so that weights left half updated are never taken for whole
        norm = self.engine.optimizer_step(learning_rate, max_norm)
        if not math.isfinite(norm):
            self.updates -= 1
        return norm

    @contextmanager
    def frozen(self, key: str) -> Iterator[TrainEngine]:
        """Yield the engine that scores as one of the algorithm's frozen models."""
        if key in self._frozen:
            yield self._frozen[key]
            return
        with adapters_off(self.engine.model):
            yield self.engine

    def hold_still_until(self, reading: Future[Any]) -> None:
        """Have the next update wait for something that reads the weights in the background."""
        self._readings = [each for each in self._readings if not each.done()] + [reading]

    def wait_for_readings(self) -> None:
        began = time.monotonic()
        wait(self._readings)
        self.seconds_held += time.monotonic() - began

    def begin_weights(self, folder: Path) -> list[Shard]:
        """Begin to save what samplers load: the adapter, or the model in their precision.

        Small files are written now. The model's shards are returned, as views of the weights.
        """
        return self._begin(folder, self.engine.dtype)

    def begin_checkpoint(self, folder: Path) -> Callable[[], None]:
        """Likewise, and return a function that writes the rest, on any thread."""
        weights = self._begin(folder / WEIGHTS, torch.float32)
        moments = optimizer_shards(self.engine)

        def finish() -> None:
            write_shards(weights, folder / WEIGHTS, SHARDS, self.ranks.index)
            write_shards(moments, folder, OPTIMIZER, self.ranks.index)

        return finish

    def save_weights(self, folder: Path) -> None:
        shards = self.begin_weights(folder)
        write_shards(shards, folder, SHARDS, self.ranks.index, self.engine.dtype)

    def save_checkpoint(self, folder: Path) -> None:
        self.begin_checkpoint(folder)()

    def _begin(self, folder: Path, dtype: torch.dtype) -> list[Shard]:
        if self._peft_model is not None:
            write_adapter(self.engine, self._peft_model, folder)
            return []
        if self.ranks.is_leader:
            write_config(self.engine, self.settings, folder, dtype)
        return model_shards(self.engine, dtype)

"""The model being trained, its optimizer and the frozen models, and how they are saved."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.lora import adapters_off
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.images import Read, no_blobs
from rollbook_learner.checkpoint import (
    restore_optimizer,
    write_adapter,
    write_model,
    write_optimizer,
)
from rollbook_learner.engines.loading import Loader
from rollbook_learner.engines.local import TrainEngine
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.settings import LearnerSettings

_WEIGHTS = "weights"


class Policy:
    loader_class = Loader

    def __init__(
        self,
        model: ModelSettings,
        learner: LearnerSettings,
        seed: int,
        *,
        frozen_models: Mapping[str, ModelSettings] | None = None,
        checkpoint: Path | None = None,
        read: Read = no_blobs,
        ranks: Ranks | None = None,
    ) -> None:
        """Start from the model as named, or from a folder that `save_checkpoint` wrote."""
        self.kind: Literal["full", "lora"] = "lora" if model.use_peft else "full"
        self.ranks = ranks or Ranks()
        self.updates = 0
        self.settings = model
        torch.manual_seed(seed)
        loader = self.loader_class(learner, self.ranks, read)
        self.engine, self._peft_model = loader.trainable(
            model, checkpoint and checkpoint / _WEIGHTS
        )
        self.engine.make_optimizer(learner)
        if checkpoint is not None:
            restore_optimizer(self.engine, checkpoint)
        # Under LoRA the starting model is there already, beneath the adapter.
        self._frozen = {
            key: loader.frozen(frozen)
            for key, frozen in (frozen_models or {}).items()
            if not (model.use_peft and frozen.name == model.name)
        }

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

    def save_weights(self, folder: Path) -> None:
        """Write what samplers load: the adapter, or the model in the precision they run it in."""
        self._save(folder, self.engine.dtype)

    def save_checkpoint(self, folder: Path) -> None:
        self._save(folder / _WEIGHTS, torch.float32)
        write_optimizer(self.engine, folder)

    def _save(self, folder: Path, dtype: torch.dtype) -> None:
        if self._peft_model is None:
            write_model(self.engine, folder, dtype)
        else:
            write_adapter(self.engine, self._peft_model, folder)

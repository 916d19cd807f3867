"""The model being trained, its optimizer and its reference; saving and restoring them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.lora import adapters_off
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.images import Read, no_blobs
from rollbook_learner import checkpoint as saving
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
        reference: ModelSettings | None = None,
        checkpoint: Path | None = None,
        read: Read = no_blobs,
        ranks: Ranks | None = None,
    ) -> None:
        """Start from the model as named, or from a folder that `save_checkpoint` wrote."""
        self.kind: Literal["full", "lora"] = "lora" if model.use_peft else "full"
        self.ranks = ranks or Ranks()
        self.updates = 0
        torch.manual_seed(seed)
        loader = self.loader_class(learner, self.ranks, read)
        self.holder, self._adapted = loader.trainable(model, checkpoint and checkpoint / _WEIGHTS)
        self.holder.make_optimizer(learner)
        if checkpoint is not None:
            saving.restore_optimizer(self.holder, checkpoint)
        # Under LoRA the starting model is there already, beneath the adapter.
        apart = reference is not None and not (model.use_peft and reference.name == model.name)
        self._reference = loader.frozen(reference) if reference and apart else None

    @property
    def network(self) -> CausalLM:
        return self.holder.network

    @property
    def parameters(self) -> dict[str, Any]:
        return self.holder.parameters

    @property
    def holders(self) -> list[TrainEngine]:
        return [holder for holder in (self.holder, self._reference) if holder is not None]

    def tree_budget(self, wanted: int) -> int:
        return min(holder.network.tree_budget(wanted) for holder in self.holders)

    def update(self, rate: float, limit: float | None) -> float:
        """Step along the gradient unless it is not finite, and return its norm."""
        self.updates += 1  # first, so that weights left half updated are never taken for whole
        norm = self.holder.update(rate, limit)
        self.updates -= not math.isfinite(norm)
        return norm

    @contextmanager
    def reference(self) -> Iterator[TrainEngine]:
        if self._reference is not None:
            yield self._reference
            return
        with adapters_off(self.holder.model):
            yield self.holder

    def save_weights(self, folder: Path) -> None:
        """Write what samplers load: the adapter, or the model in the precision they run it in."""
        self._save(folder, self.holder.dtype)

    def save_checkpoint(self, folder: Path) -> None:
        self._save(folder / _WEIGHTS, torch.float32)
        saving.write_optimizer(self.holder, folder)

    def _save(self, folder: Path, dtype: torch.dtype) -> None:
        if self._adapted is None:
            saving.write_model(self.holder, folder, dtype)
        else:
            saving.write_adapter(self.holder, self._adapted, folder)

"""A frozen model with a predictor and perhaps an adapter. Only those two are trained and saved."""

from pathlib import Path
from typing import Any

import torch

from rollbook_core.models.causal_lm import compute_dtype, pick_device
from rollbook_core.models.hub import model_folder
from rollbook_core.models.lora import save_adapter
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_of
from rollbook_glimpse.design import FOLDER, predictor_in
from rollbook_glimpse.pruned_model import GlimpseNetwork
from rollbook_learner.engines.activations import recompute_layers
from rollbook_learner.engines.loading import Loader, choose_trained
from rollbook_learner.engines.local import TrainEngine
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.policy import Policy


class GlimpseTrainEngine(TrainEngine):
    network: GlimpseNetwork

    def __init__(self, network: GlimpseNetwork, dtype: torch.dtype) -> None:
        self._start(network.model, dtype, Ranks())
        self.network = network
        self.adapter = {n: v for n, v in network.model.named_parameters() if v.requires_grad}
        self.tensors = self.adapter | dict(network.predictor.named_parameters("predictor"))


class GlimpseLoader(Loader):
    def trainable(self, settings: ModelSettings, saved: Path | None) -> tuple[TrainEngine, Any]:
        folder, dtype = model_folder(settings), compute_dtype(settings, pick_device())
        model, adapted = self._model(folder, settings, dtype).requires_grad_(False), None
        if settings.use_peft:
            adapted = choose_trained(model, settings, family_of(folder), saved)
        if self._settings.gradient_checkpointing:
            recompute_layers(model)
        network = GlimpseNetwork.around(
            model, folder, settings, self._read, saved and predictor_in(saved)
        )
        return GlimpseTrainEngine(network, dtype), adapted


class GlimpsePolicy(Policy):
    loader_class = GlimpseLoader
    engine: GlimpseTrainEngine

    def __init__(self, model: ModelSettings, *arguments: Any, **options: Any) -> None:
        super().__init__(model, *arguments, **options)
        self.settings = model

    def _save(self, folder: Path, dtype: torch.dtype) -> None:
        self.engine.network.predictor.save(folder if self._adapted is None else folder / FOLDER)
        if self._adapted is not None:
            tensors = {name: value.detach().cpu() for name, value in self.engine.adapter.items()}
            save_adapter(self._adapted, tensors, folder)

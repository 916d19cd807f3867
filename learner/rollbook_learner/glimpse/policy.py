"""A frozen model with a predictor and perhaps an adapter. Only those two are trained and saved."""

from pathlib import Path
from typing import Any

import torch

from rollbook_core.adapters import save_adapter
from rollbook_core.glimpse.design import FOLDER, predictor_in
from rollbook_core.glimpse.network import GlimpseNetwork
from rollbook_core.hub import model_folder
from rollbook_core.network import compute_dtype, pick_device
from rollbook_core.settings import ModelSettings
from rollbook_core.vision.families import family_of
from rollbook_learner.activations import recompute_layers
from rollbook_learner.holder import Holder
from rollbook_learner.loading import Loader, choose_trained
from rollbook_learner.parallel.ranks import Ranks
from rollbook_learner.policy import Policy


class GlimpseHolder(Holder):
    network: GlimpseNetwork

    def __init__(self, network: GlimpseNetwork, dtype: torch.dtype) -> None:
        self._start(network.model, dtype, Ranks())
        self.network = network
        self.adapter = {n: v for n, v in network.model.named_parameters() if v.requires_grad}
        self.tensors = self.adapter | dict(network.predictor.named_parameters("predictor"))


class GlimpseLoader(Loader):
    def trainable(self, settings: ModelSettings, saved: Path | None) -> tuple[Holder, Any]:
        folder, dtype = model_folder(settings), compute_dtype(settings, pick_device())
        model, adapted = self._model(folder, settings, dtype).requires_grad_(False), None
        if settings.use_peft:
            adapted = choose_trained(model, settings, family_of(folder), saved)
        if self._settings.gradient_checkpointing:
            recompute_layers(model)
        network = GlimpseNetwork.around(
            model, folder, settings, self._read, saved and predictor_in(saved)
        )
        return GlimpseHolder(network, dtype), adapted


class GlimpsePolicy(Policy):
    loader_class = GlimpseLoader
    holder: GlimpseHolder

    def __init__(self, model: ModelSettings, *arguments: Any, **options: Any) -> None:
        super().__init__(model, *arguments, **options)
        self.settings = model

    def _save(self, folder: Path, dtype: torch.dtype) -> None:
        self.holder.network.predictor.save(folder if self._adapted is None else folder / FOLDER)
        if self._adapted is not None:
            tensors = {name: value.detach().cpu() for name, value in self.holder.adapter.items()}
            save_adapter(self._adapted, tensors, folder)

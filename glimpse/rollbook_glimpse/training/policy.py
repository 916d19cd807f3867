"""A frozen model with a predictor and perhaps an adapter. Only those two are trained and saved."""

from pathlib import Path

import torch
from peft import PeftModel

from rollbook_core.models.causal_lm import compute_dtype, pick_device
from rollbook_core.models.hub import model_folder
from rollbook_core.models.lora import save_adapter
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_of
from rollbook_core.weights.shards import Shard
from rollbook_glimpse.design import FOLDER, predictor_in
from rollbook_glimpse.pruned_model import PrunedCausalLM
from rollbook_learner.engines.activations import recompute_layers
from rollbook_learner.engines.loading import Loader, select_trainable
from rollbook_learner.engines.local import TrainEngine
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.policy import Policy


class GlimpseTrainEngine(TrainEngine):
    lm: PrunedCausalLM

    def __init__(self, lm: PrunedCausalLM, dtype: torch.dtype) -> None:
        super().__init__(lm.model, dtype, Ranks())
        self.lm = lm
        self.adapter = {n: v for n, v in lm.model.named_parameters() if v.requires_grad}
        self.tensors = self.adapter | dict(lm.predictor.named_parameters("predictor"))


class GlimpseLoader(Loader):
    def trainable(
        self, settings: ModelSettings, saved: Path | None
    ) -> tuple[TrainEngine, PeftModel | None]:
        folder, dtype = model_folder(settings), compute_dtype(settings, pick_device())
        model, peft_model = self._model(folder, settings, dtype).requires_grad_(False), None
        if settings.use_peft:
            peft_model = select_trainable(model, settings, family_of(folder), saved)
        if self._settings.gradient_checkpointing:
            recompute_layers(model)
        lm = PrunedCausalLM.from_model(
            model, folder, settings, self._read, saved and predictor_in(saved)
        )
        return GlimpseTrainEngine(lm, dtype), peft_model


class GlimpsePolicy(Policy):
    loader_class = GlimpseLoader
    engine: GlimpseTrainEngine

    def _begin(self, folder: Path, dtype: torch.dtype) -> list[Shard]:
        self.engine.lm.predictor.save(folder if self._peft_model is None else folder / FOLDER)
        if self._peft_model is not None:
            tensors = {name: value.detach().cpu() for name, value in self.engine.adapter.items()}
            save_adapter(self._peft_model, tensors, folder)
        return []

"""From a model's files to a holder: whole in one process, or a part on each rank."""

import re
from pathlib import Path
from typing import Any

import torch

from rollbook_core.cpu_sharing import rebalance_between_layers
from rollbook_core.errors import ModelError
from rollbook_core.models import lora
from rollbook_core.models.causal_lm import compute_dtype, load_model, pick_device
from rollbook_core.models.hub import model_folder
from rollbook_core.models.kernels.cpu_linear import pack_frozen_linears, speed_up_linears
from rollbook_core.models.kernels.fused import fuse_layers
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_core.models.vision.families import family_of
from rollbook_core.models.vision.freezing import frozen_modules
from rollbook_core.models.vision.images import Read
from rollbook_learner.engines.activations import recompute_layers
from rollbook_learner.engines.local import TrainEngine
from rollbook_learner.engines.meta_init import StoredWeights, unloaded_model
from rollbook_learner.parallel.mesh import ParallelDims, Ranks
from rollbook_learner.settings import LearnerSettings


class Loader:
    def __init__(self, settings: LearnerSettings, ranks: Ranks, read: Read) -> None:
        self._settings, self._ranks, self._read = settings, ranks, read

    def trainable(self, settings: ModelSettings, saved: Path | None) -> tuple[TrainEngine, Any]:
        """Return the model as named or as `saved`, and PEFT's wrapper if it has an adapter."""
        folder, dtype = model_folder(settings), compute_dtype(settings, pick_device())
        if not settings.use_peft:
            # Float32 masters: in bfloat16 an update of 1e-6 would round to nothing.
            folder, dtype = saved or folder, torch.float32
        model = self._model(folder, settings, dtype)
        adapted = choose_trained(model, settings, family_of(folder), saved)
        if self._settings.gradient_checkpointing:
            recompute_layers(model)
        return self._engine_for(model, folder, settings, dtype, self._settings.strategy), adapted

    def frozen(self, settings: ModelSettings) -> TrainEngine:
        settings = settings.model_copy(update={"freeze_vision_modules": True})
        folder, dtype = model_folder(settings), compute_dtype(settings, pick_device())
        model = self._model(folder, settings, dtype).requires_grad_(False)
        return self._engine_for(model, folder, settings, dtype, "fsdp")

    def _model(self, folder: Path, settings: ModelSettings, dtype: torch.dtype) -> Any:
        if isinstance(self._ranks, ParallelDims):
            model = unloaded_model(folder, settings, dtype)
        else:
            model = load_model(folder, settings, dtype, pick_device())
        rebalance_between_layers(model)
        if self._settings.tp_size == 1 and pick_device().type == "cpu":
            speed_up_linears(model, constant=False)
        return model

    def _engine_for(
        self, model: Any, folder: Path, settings: ModelSettings, stored: torch.dtype, strategy: str
    ) -> TrainEngine:
        embedder, dtype = self._embedder(settings), compute_dtype(settings, pick_device())
        if not isinstance(self._ranks, ParallelDims):
            pack_frozen_linears(model)
            fuse_layers(model)
            return TrainEngine(model, embedder, dtype)
        from rollbook_learner.engines.deepspeed import DeepSpeedEngine
        from rollbook_learner.engines.fsdp import FsdpEngine

        files = StoredWeights(folder, settings, stored)
        adapter = {n: v.detach().clone() for n, v in model.named_parameters() if ".lora_" in n}
        kind = DeepSpeedEngine if strategy == "deepspeed" else FsdpEngine
        engine = kind(model, embedder, dtype, self._settings, self._ranks)
        base = {n.replace(".base_layer", ""): n for n in engine.tensors if n not in adapter}
        for name, whole in files.read(base):
            engine.assign(base[name], whole)
        for name in filter(engine.tensors.__contains__, adapter):
            engine.assign(name, adapter[name])
        engine.finish_loading()
        return engine

    def _embedder(self, settings: ModelSettings) -> VisionEmbedder | None:
        if (family := family_of(model_folder(settings))) is None:
            return None
        gib = settings.feature_cache_gib
        if settings.freeze_vision_modules:
            return VisionEmbedder(family, self._read, "features", gib)
        return VisionEmbedder(family, self._read, "states" if settings.fix_vit else None, gib)


def choose_trained(model: Any, settings: ModelSettings, family: Any, saved: Path | None) -> Any:
    """Freeze what is not trained. Return PEFT's wrapper, if an adapter is."""
    frozen = frozen_modules(family, settings)
    if not settings.use_peft:
        for name, parameter in model.named_parameters():
            if frozen and re.fullmatch(frozen, name):
                parameter.requires_grad_(False)
        return None
    if saved is None:
        adapted = lora.attach_new_adapter(model, settings, frozen)
    else:
        adapted = lora.attach_saved_adapter(model, saved, trainable=True)
    trained = (name for name, each in model.named_parameters() if each.requires_grad)
    if family and settings.fix_vit and not any(re.match(family.mergers, n) for n in trained):
        raise ModelError(
            "model.fix_vit leaves the merger to train, but model.lora_target_modules names no "
            "layer of it. Add one, or set model.freeze_vision_modules in its place."
        )
    return adapted

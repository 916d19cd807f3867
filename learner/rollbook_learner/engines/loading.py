"""From a model's files to a train engine: whole in one process, or a part on each rank."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from rollbook_core.cpu_sharing import rebalance_between_layers
from rollbook_core.errors import ModelError
from rollbook_core.models import lora
from rollbook_core.models.causal_lm import compute_dtype, load_model, pick_device
from rollbook_core.models.hub import ReadFiles, model_folder
from rollbook_core.models.kernels.cpu_linear import speed_up_linears
from rollbook_core.models.kernels.fused import fuse_layers
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_core.models.vision.families import Family, family_of, frozen_modules
from rollbook_core.models.vision.images import Read
from rollbook_core.weights.model_files import load_in_place, open_tensors
from rollbook_learner.engines.activations import recompute_layers
from rollbook_learner.engines.local import LocalEngine, TrainEngine
from rollbook_learner.engines.meta_init import model_without_weights
from rollbook_learner.engines.strategies import Fsdp, Strategy
from rollbook_learner.parallel.mesh import ParallelDims, Ranks

if TYPE_CHECKING:
    from rollbook_core.models.settings import ModelSettings
    from rollbook_learner.settings import LearnerSettings


class Loader:
    def __init__(self, settings: "LearnerSettings", ranks: Ranks, read: Read) -> None:
        self._settings, self._ranks, self._read = settings, ranks, read
        self.read_files: list[ReadFiles] = []

    def trainable(
        self, settings: "ModelSettings", saved: Path | None
    ) -> tuple[TrainEngine, PeftModel | None]:
        """Return the model as named or as `saved`, and PEFT's wrapper if it has an adapter."""
        folder, dtype = model_folder(settings), compute_dtype(settings, pick_device())
        if not settings.use_peft:
            # Float32 masters: in bfloat16 an update of 1e-6 would round to nothing.
            dtype = torch.float32
        model = self._model(folder, settings, dtype, frozen=settings.use_peft)
        start = Path(settings.adapter) if settings.adapter else None
        peft_model = select_trainable(model, settings, family_of(folder), saved or start)
        if self._settings.gradient_checkpointing:
            recompute_layers(model)
        resumed = None if settings.use_peft else saved
        engine = self._engine_for(model, resumed, settings, dtype, self._settings.sharding)
        return engine, peft_model

    def frozen(self, settings: "ModelSettings") -> TrainEngine:
        """Return a model that only scores. On several ranks it is always sharded by FSDP."""
        settings = settings.model_copy(update={"freeze_vision_modules": True})
        folder, dtype = model_folder(settings), compute_dtype(settings, pick_device())
        model = self._model(folder, settings, dtype, frozen=True)
        if settings.adapter:
            lora.attach_saved_adapter(model, Path(settings.adapter), trainable=False)
        return self._engine_for(model.requires_grad_(False), None, settings, dtype, Fsdp())

    def _model(
        self, folder: Path, settings: "ModelSettings", dtype: torch.dtype, *, frozen: bool = False
    ) -> PreTrainedModel:
        if isinstance(self._ranks, ParallelDims):
            model = model_without_weights(folder, settings, dtype)
        else:
            model = load_model(folder, settings, dtype, pick_device(), frozen=frozen)
            if frozen and pick_device().type == "cpu":
                self.read_files.append(ReadFiles(folder))
        rebalance_between_layers(model)
        if self._settings.tp_size == 1 and pick_device().type == "cpu":
            speed_up_linears(model)
        return model

    def _engine_for(
        self,
        model: PreTrainedModel,
        resumed: Path | None,
        settings: "ModelSettings",
        stored_dtype: torch.dtype,
        strategy: Strategy,
    ) -> TrainEngine:
        embedder, dtype = self._embedder(settings), compute_dtype(settings, pick_device())
        if not isinstance(self._ranks, ParallelDims):
            if resumed:
                load_in_place(model, open_tensors(resumed, settings, stored_dtype))
            fuse_layers(model)
            return LocalEngine(model, embedder, dtype)
        files = open_tensors(resumed or model_folder(settings), settings, stored_dtype)
        adapter = {n: v.detach().clone() for n, v in model.named_parameters() if ".lora_" in n}
        engine = strategy.engine_class()(model, embedder, dtype, self._settings, self._ranks)
        base = {n.replace(".base_layer", ""): n for n in engine.tensors if n not in adapter}
        for name, full in files.read(base):
            engine.load_tensor(base[name], full)
        for name, full in adapter.items():
            if name in engine.tensors:  # else it is another stage's
                engine.load_tensor(name, full)
        engine.finish_loading()
        return engine

    def _embedder(self, settings: "ModelSettings") -> VisionEmbedder | None:
        if (family := family_of(model_folder(settings))) is None:
            return None
        gib = settings.feature_cache_gib
        if settings.freeze_vision_modules:
            return VisionEmbedder(family, self._read, "features", gib)
        return VisionEmbedder(family, self._read, "states" if settings.fix_vit else None, gib)


def select_trainable(
    model: PreTrainedModel,
    settings: "ModelSettings",
    family: Family | type[Family] | None,
    saved: Path | None,
) -> PeftModel | None:
    """Freeze what is not trained. Return PEFT's wrapper, if an adapter is."""
    frozen = frozen_modules(model, settings, family)
    if not settings.use_peft:
        for name, parameter in model.named_parameters():
            if frozen and re.fullmatch(frozen, name):
                parameter.requires_grad_(False)
        return None
    if saved is None:
        peft_model = lora.attach_new_adapter(model, settings, frozen)
    else:
        peft_model = lora.attach_saved_adapter(model, saved, trainable=True)
    trained = (name for name, each in model.named_parameters() if each.requires_grad)
    if family and settings.fix_vit and not any(re.match(family.mergers, n) for n in trained):
        raise ModelError(
            "model.fix_vit leaves the merger to train, but model.lora_target_modules names no "
            "layer of it. Add one, or set model.freeze_vision_modules in its place."
        )
    return peft_model

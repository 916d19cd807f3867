"""The model inside the Transformers engine, and how a version is loaded into it."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from rollbook_core.models.causal_lm import (
    CausalLM,
    compute_dtype,
    load_model,
    may_change_its_weights,
    pick_device,
)
from rollbook_core.models.kernels.cpu_linear import pack_linears, speed_up_linears
from rollbook_core.models.kernels.fused import fuse_layers
from rollbook_core.models.layers import text_decoder
from rollbook_core.models.lora import attach_saved_adapter, load_adapter_weights
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_core.models.vision.families import family_of
from rollbook_core.models.vision.images import Read, no_blobs
from rollbook_core.types import Floats, Ids, MediaItem, Weights
from rollbook_core.weights.adapters import differing_in_adapter
from rollbook_core.weights.model_files import expected_checksums, load_in_place
from rollbook_core.weights.patches import Changes
from rollbook_core.weights.shards import ShardFiles, has_shards
from rollbook_sampler.engines.transformers.shared_decoder import can_share_prompts

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

    from rollbook_core.models.settings import ModelSettings


class Policy:
    lm: CausalLM
    shares_prompts: bool
    _holds_base: bool
    _adapted: "PeftModel | None"

    def __init__(self, folder: Path, settings: "ModelSettings", read: Read = no_blobs) -> None:
        self._base, self._settings = folder, settings
        self._embedder = None
        if family := family_of(folder):
            gib = settings.feature_cache_gib
            self._embedder = VisionEmbedder(
                family, read, "states" if settings.fix_vit else "features", gib
            )
        self.version, self.records_experts = 0, settings.routing_replay
        self._load_whole(folder)

    def load(self, version: int, weights: Weights | None) -> None:
        if weights and weights.kind != "lora" and self.loads_in_place(weights):
            self._overwrite(weights)
        elif weights and weights.kind == "full":
            self._load_whole(weights.folder)
        elif not self._holds_base:
            self._load_whole(self._base)
        if weights and weights.kind == "lora":
            self._load_adapter(weights.folder)
        elif self._adapted is not None:
            self._adapted.unload()
            self._adapted = None
        if self._embedder and not (self._settings.fix_vit or self._settings.freeze_vision_modules):
            self._embedder.cache.clear()
        self.version = version

    def loads_in_place(self, weights: Weights | None) -> bool:
        """Whether loading these would leave every tensor where it is in memory."""
        if weights is None:
            return False
        if weights.kind == "lora":
            return self._holds_base and self._adapted is not None
        return self._adapted is None and (weights.kind == "patch" or has_shards(weights.folder))

    def differing(self, weights: Weights | None) -> list[str]:
        if weights is None:  # the model as named is read anew, as at the start
            return []
        if weights.kind == "lora":
            return differing_in_adapter(self._adapted, weights.folder)
        expected = expected_checksums(weights, self._settings, self.lm.model.dtype)
        return expected.differing(self.lm.model.state_dict())

    def score(self, tokens: Ids, pictures: Sequence[MediaItem] = ()) -> Floats:
        return self.lm.score(tokens, pictures)

    def offload(self) -> None:
        """Move the model to host memory, and hand the GPU's back."""
        if self.lm.device.type != "cuda":
            return
        if self._embedder:
            self._embedder.cache.clear()
        self.lm.model.to("cpu")
        gc.collect()
        torch.cuda.empty_cache()

    def restore(self) -> None:
        self.lm.model.to(self.lm.device)

    @torch.no_grad()
    def _load_whole(self, folder: Path) -> None:
        self._adapted = None
        if hasattr(self, "lm"):
            del self.lm  # two models may not fit
        device = pick_device()
        dtype, frozen = compute_dtype(self._settings, device), self._settings.use_peft
        model = load_model(folder, self._settings, dtype, device, frozen=frozen)
        speed_up_linears(model)
        _pack_for_decoding(model)
        fuse_layers(model)
        self.lm = self._lm_for(model)
        if may_change_its_weights(model.config, self._settings):  # in the passes that tried it
            _pack_for_decoding(model)
        self.shares_prompts = can_share_prompts(self.lm)
        self._holds_base = folder == self._base

    @torch.no_grad()
    def _overwrite(self, weights: Weights) -> None:
        model, self._holds_base = self.lm.model, False
        if weights.kind == "full":
            load_in_place(model, ShardFiles(weights.folder))
        else:
            own = model.state_dict()
            for change in Changes(weights.folder):
                tensor = own[change.name]
                tensor.put_(change.positions.to(tensor.device), change.values.to(tensor))
        _pack_for_decoding(model)

    def _lm_for(self, model: "PreTrainedModel") -> CausalLM:
        return CausalLM(model, self._embedder)

    def _load_adapter(self, folder: Path) -> None:
        # Never merged: the base stays bit-identical, and no update is lost in a sum with it.
        if self._adapted is None:
            self._adapted = attach_saved_adapter(self.lm.model, folder, trainable=False)
            fuse_layers(self.lm.model)
        else:
            load_adapter_weights(self._adapted, folder)


def _pack_for_decoding(model: "PreTrainedModel") -> None:
    """A vision encoder takes many rows at once, and would gain nothing."""
    pack_linears(torch.nn.ModuleList([text_decoder(model), model.get_output_embeddings()]))

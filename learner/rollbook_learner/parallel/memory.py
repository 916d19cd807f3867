"""What a layout will need, worked out from a model's config without loading a weight.

The model is built on the meta device, and each weight is placed on its stage and divided as the
engines would divide it. That counts weights, gradients and the optimizer's state. What a pass
holds besides is in pass_memory.py. benchmarks/learner_memory.py compares the sum with real steps.
"""

import re
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from rollbook_core.models.causal_lm import may_change_its_weights
from rollbook_core.models.kernels.cpu_linear import SMALLEST_WEIGHT, half_packed_bytes
from rollbook_core.models.layers import decoder_layers, text_decoder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import BY_MODEL_TYPE
from rollbook_learner.engines.loading import select_trainable
from rollbook_learner.engines.local import tensor_aliases
from rollbook_learner.engines.meta_init import meta_model
from rollbook_learner.parallel.pass_memory import PassMemory
from rollbook_learner.settings import LearnerSettings

_MATRIX = re.compile(r"_proj(\.base_layer)?(\.weight|\.bias)?$|embed_tokens|lm_head")


@dataclass(frozen=True)
class Estimate:
    """All in bytes but the two counts. Memory is that of the fullest rank."""

    parameters: int
    trained_parameters: int
    memory: dict[str, int]
    offloaded: int
    sampler_weights: int
    published: int
    checkpoint: int
    between_ranks: int  # what a rank gathers and reduces for a micro-batch
    published_copy: int  # in a rank's host memory, to find what a step changed
    sampler_packed: int  # beside `sampler_weights`, on the Transformers engine on a CPU


@dataclass(frozen=True)
class _Weight:
    size: int
    is_trained: bool
    frozen_itemsize: int  # in a model that is frozen, or beneath an adapter
    layer: int | None  # of the decoder
    stages: frozenset[int]
    split: int  # ranks that each have a part of it while computing
    shards: int  # ranks that shard such a part between passes


class Estimator:
    def __init__(
        self,
        config: PreTrainedConfig,
        model: ModelSettings,
        learner: LearnerSettings,
        dtype: torch.dtype,
        *,
        on_gpu: bool = True,
    ) -> None:
        self._text, self._model, self._learner = config.get_text_config(), model, learner
        self._itemsize, self._on_gpu = dtype.itemsize, on_gpu
        self._family = BY_MODEL_TYPE.get(config.model_type)
        self._is_saved_in_half = config.dtype in (torch.bfloat16, torch.float16)
        built = meta_model(config, model, dtype)
        linears = (each.weight for each in built.modules() if type(each) is nn.Linear)
        large = {each for each in linears if each.numel() >= SMALLEST_WEIGHT and not on_gpu}
        head = built.get_output_embeddings().weight
        self._packed = large & {head, *text_decoder(built).parameters()}
        maps = config.dtype == torch.bfloat16 and not may_change_its_weights(config, model)
        self._mapped = large - {head} if maps else set()
        select_trainable(built, model, self._family, None)
        names, layers = tensor_aliases(built), decoder_layers(built)
        layer_of = {each: n for n, layer in enumerate(layers) for each in layer.parameters()}
        self._weights = [
            self._place(names[name], each, layer_of.get(each))
            for name, each in built.named_parameters()
        ]
        self._pass = PassMemory(built, model, learner, dtype, on_gpu=on_gpu)
        self._zero = learner.sharding.zero_config(learner)

    def estimate(
        self, tokens: int, frozen_models: int, *, row: int | None = None, truncates: bool = False
    ) -> Estimate:
        """`tokens` are those of a micro-batch, and `row` those of its longest row.

        A frozen model counts as the policy's size. Sampling `truncates` by top-p, top-k or min-p.
        """
        stages = [
            self._stage(n, frozen_models) | self._pass.parts(n, tokens, row or tokens, truncates)
            for n in range(self._learner.pp_size)
        ]
        memory = max(stages, key=lambda parts: sum(parts.values()))
        offloads = {"optimizer": "offload_optimizer", "gradients": "offload_optimizer"}
        offloads["weights"] = "offload_param"
        offloaded = [
            k for k, key in offloads.items() if self._zero.get(key, {}).get("device") == "cpu"
        ]
        total = sum(weight.size for weight in self._weights)
        trained = sum(weight.size for weight in self._weights if weight.is_trained)
        saved = trained if self._model.use_peft else total
        if self._is_saved_in_half and self._model.use_peft and self._itemsize == 4:
            packed = sum(half_packed_bytes(*each.shape) for each in self._packed)
        else:
            packed = sum(each.nbytes for each in self._packed)
        mapped = sum(each.numel() for each in self._mapped) if self._model.use_peft else 0
        return Estimate(
            parameters=total,
            trained_parameters=trained,
            memory={name: 0 if name in offloaded else round(size) for name, size in memory.items()},
            offloaded=round(sum(memory[name] for name in offloaded)),
            sampler_weights=(total - mapped) * self._itemsize + 2 * mapped,
            published=4 * trained if self._model.use_peft else total * self._itemsize,
            checkpoint=4 * saved + 8 * trained,
            between_ranks=round(sum(map(self._traffic, self._weights)) / self._learner.pp_size),
            published_copy=round(max(map(self._published_copy, range(self._learner.pp_size)))),
            sampler_packed=packed,
        )

    def _place(self, names: list[str], weight: Tensor, layer: int | None) -> _Weight:
        layout, name = self._learner, names[0]
        is_vision = self._family is not None and bool(re.match(self._family.tower, name))
        if layer is not None:
            stages = {layer * layout.pp_size // self._text.num_hidden_layers % layout.pp_size}
        else:
            stages = {0 if is_vision or "embed" in each else layout.pp_size - 1 for each in names}
        split = layout.tp_size if not is_vision and _MATRIX.search(name) else 1
        shards = layout.replicas * layout.cp_size
        if ".experts." in name and ".lora_" not in name:
            split, shards = layout.tp_size * layout.ep_size, shards // layout.ep_size
        itemsize = 2 if weight in self._mapped and not layout.is_distributed else self._itemsize
        return _Weight(
            weight.numel(), weight.requires_grad, itemsize, layer, frozenset(stages), split, shards
        )

    def _stage(self, stage: int, frozen_models: int) -> dict[str, float]:
        weights = [weight for weight in self._weights if stage in weight.stages]
        kept = [self._resident_bytes(weight) for weight in weights]
        parts = ("weights", "gradients", "optimizer")
        memory = {name: sum(each[index] for each in kept) for index, name in enumerate(parts)}
        frozen = sum(w.size / w.split / w.shards * w.frozen_itemsize for w in weights)
        return memory | {
            "reference": frozen * frozen_models,
            "weights in use": self._gathered_bytes(weights),
            "gradients in transit": self._gradients_in_transit(weights),
            "published copy": 0 if self._on_gpu else self._published_copy(stage),
        }

    def _resident_bytes(self, weight: _Weight) -> tuple[float, float, float]:
        """Return the bytes of a weight, of its gradient and of the optimizer's state for it."""
        full = weight.size / weight.split
        shard = full / weight.shards
        if self._zero:
            stage = self._zero["stage"]
            data = self._itemsize * (shard if stage == 3 else full)
            gradient = 4 * shard if stage > 1 else self._itemsize * full
            optimizer = 12 * shard  # a float32 master beside Adam's two moments
        else:
            is_beneath_adapter = self._model.use_peft and not weight.is_trained
            data = shard * (weight.frozen_itemsize if is_beneath_adapter else 4)
            gradient, optimizer = 4 * shard, 8 * shard
        return (data, gradient, optimizer) if weight.is_trained else (data, 0, 0)

    def _gathered_bytes(self, weights: list[_Weight]) -> float:
        """Gathered or cast copies: two layers at once, and all that is outside the layers."""
        if self._zero.get("stage") in (1, 2):
            return 0
        if not self._learner.is_distributed:
            casts = self._itemsize < 4 and not self._model.use_peft
            return sum(weight.size for weight in weights) * self._itemsize if casts else 0
        by_layer: dict[int | None, float] = {}
        for weight in weights:
            copies = 2 if weight.is_trained else 1  # with its gradient
            size = weight.size / weight.split * self._itemsize * copies
            by_layer[weight.layer] = by_layer.get(weight.layer, 0) + size
        return by_layer.pop(None, 0) + 2 * max(by_layer.values(), default=0)

    def _gradients_in_transit(self, weights: list[_Weight]) -> float:
        """A weight's gradient is made whole, and only then added to that of earlier passes."""
        trained = [weight for weight in weights if weight.is_trained]
        largest = max((weight.size / weight.split for weight in trained), default=0)
        if not self._learner.is_distributed:  # the head's is first summed over chunks of logits
            return largest * (4 + self._itemsize)
        # FSDP also copies a unit's gradients into one float32 buffer, to reduce them.
        layers = Counter[int | None]()
        for weight in trained:
            layers[weight.layer] += weight.size // weight.split
        return max(largest * self._itemsize, 4 * max(layers.values(), default=0))

    def _published_copy(self, stage: int) -> float:
        if self._model.use_peft or self._itemsize == 4:
            return 0
        own = (w for w in self._weights if w.is_trained and stage in w.stages)
        return sum(w.size / w.split / w.shards for w in own) * self._itemsize

    def _traffic(self, weight: _Weight) -> float:
        remote = weight.size / weight.split * (1 - 1 / weight.shards)
        gathers = 2 if self._zero.get("stage", 3) == 3 else 0
        gradient = 4 if weight.is_trained else 0
        return remote * (gathers * self._itemsize + gradient)

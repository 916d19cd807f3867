"""What a layout will need, worked out from a model's config without loading a weight.

The model is built on the meta device, and each weight is placed on its stage and divided as the
engines would divide it. That counts weights, gradients and the optimizer's state. Activations and
logits are rough formulas.
"""

import re
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import BY_MODEL_TYPE
from rollbook_learner.engines.loading import select_trainable
from rollbook_learner.engines.local import tensor_aliases
from rollbook_learner.engines.meta_init import meta_model
from rollbook_learner.settings import LearnerSettings

_LAYER = re.compile(r"\.(?:layers|h|blocks)\.(\d+)\.")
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


@dataclass(frozen=True)
class _Weight:
    size: int
    is_trained: bool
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
    ) -> None:
        self._text, self._model, self._learner = config.get_text_config(), model, learner
        self._itemsize = dtype.itemsize
        self._family = BY_MODEL_TYPE.get(config.model_type)
        built = meta_model(config, model, dtype)
        select_trainable(built, model, self._family, None)
        names = tensor_aliases(built)
        self._weights = [self._place(names[name], each) for name, each in built.named_parameters()]
        self._zero = learner.sharding.zero_config(learner)

    def estimate(self, tokens: int, frozen_models: int) -> Estimate:
        """`tokens` are those of a micro-batch. A frozen model counts as the policy's size."""
        stages = [self._stage(n, tokens, frozen_models) for n in range(self._learner.pp_size)]
        memory = max(stages, key=lambda parts: sum(parts.values()))
        offloads = {"optimizer": "offload_optimizer", "gradients": "offload_optimizer"}
        offloads["weights"] = "offload_param"
        offloaded = [
            k for k, key in offloads.items() if self._zero.get(key, {}).get("device") == "cpu"
        ]
        total = sum(weight.size for weight in self._weights)
        trained = sum(weight.size for weight in self._weights if weight.is_trained)
        saved = trained if self._model.use_peft else total
        return Estimate(
            parameters=total,
            trained_parameters=trained,
            memory={name: 0 if name in offloaded else round(size) for name, size in memory.items()},
            offloaded=round(sum(memory[name] for name in offloaded)),
            sampler_weights=total * self._itemsize,
            published=4 * trained if self._model.use_peft else total * self._itemsize,
            checkpoint=4 * saved + 8 * trained,
            between_ranks=round(sum(map(self._traffic, self._weights)) / self._learner.pp_size),
        )

    def _place(self, names: list[str], weight: Tensor) -> _Weight:
        layout, name = self._learner, names[0]
        is_vision = self._family is not None and bool(re.match(self._family.tower, name))
        layer = int(found[1]) if not is_vision and (found := _LAYER.search(name)) else None
        if layer is not None:
            stages = {layer * layout.pp_size // self._text.num_hidden_layers}
        else:
            stages = {0 if is_vision or "embed" in each else layout.pp_size - 1 for each in names}
        split = layout.tp_size if not is_vision and _MATRIX.search(name) else 1
        shards = layout.replicas * layout.cp_size
        if ".experts." in name and ".lora_" not in name:
            split, shards = layout.tp_size * layout.ep_size, shards // layout.ep_size
        return _Weight(
            weight.numel(), weight.requires_grad, layer, frozenset(stages), split, shards
        )

    def _stage(self, stage: int, tokens: int, frozen_models: int) -> dict[str, float]:
        weights = [weight for weight in self._weights if stage in weight.stages]
        kept = [self._resident_bytes(weight) for weight in weights]
        parts = ("weights", "gradients", "optimizer")
        memory = {name: sum(each[index] for each in kept) for index, name in enumerate(parts)}
        frozen = sum(w.size / w.split / w.shards for w in weights) * self._itemsize
        return memory | {
            "reference": frozen * frozen_models,
            "weights in use": self._gathered_bytes(weights),
            "activations": self._activations(stage, tokens),
            "logits": self._logits(tokens) if stage == self._learner.pp_size - 1 else 0,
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
            data = shard * (self._itemsize if is_beneath_adapter else 4)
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

    def _activations(self, stage: int, tokens: int) -> float:
        text, layout, hidden = self._text, self._learner, self._text.hidden_size
        head = getattr(text, "head_dim", None) or hidden // text.num_attention_heads
        inner = getattr(text, "intermediate_size", None) or 4 * hidden
        if chosen := getattr(text, "num_experts_per_tok", None):
            inner = chosen * (getattr(text, "moe_intermediate_size", inner) + hidden // 2)
        # Two norms with float32 inside, four tensors in attention, and four in the MLP.
        split = (4 * text.num_attention_heads * head + 4 * inner) / layout.tp_size
        layer = 16 * hidden + (2 * hidden + split) * self._itemsize
        kept = hidden * self._itemsize if layout.gradient_checkpointing else layer
        layers = text.num_hidden_layers // layout.pp_size * (layout.pp_size - stage)
        saved = 0 if layout.activation_offloading else kept * layers
        return float(tokens / layout.cp_size * (saved + layer))

    def _logits(self, tokens: int) -> float:
        rows = min(tokens, self._learner.loss_seq_chunk_size)
        return float(3 * 4 * rows * self._text.vocab_size / self._learner.tp_size)

    def _traffic(self, weight: _Weight) -> float:
        remote = weight.size / weight.split * (1 - 1 / weight.shards)
        gathers = 2 if self._zero.get("stage", 3) == 3 else 0
        gradient = 4 if weight.is_trained else 0
        return remote * (gathers * self._itemsize + gradient)

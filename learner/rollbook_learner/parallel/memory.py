"""What a layout will need, worked out from a model's config without loading a weight."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import BY_MODEL_TYPE
from rollbook_learner.engines.deepspeed_config import users_config
from rollbook_learner.engines.loading import choose_trained
from rollbook_learner.engines.local import names_by_weight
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
    sharers: int  # ranks that shard such a part between passes


class Estimator:
    def __init__(
        self, config: Any, model: ModelSettings, learner: LearnerSettings, dtype: torch.dtype
    ) -> None:
        self._text, self._model, self._learner = config.get_text_config(), model, learner
        self._width = dtype.itemsize
        self._family = BY_MODEL_TYPE.get(config.model_type)
        built = meta_model(config, model, dtype)
        choose_trained(built, model, self._family, None)
        names = names_by_weight(built)
        self._weights = [self._place(names[name], each) for name, each in built.named_parameters()]
        self._zero = {}
        if learner.strategy == "deepspeed":
            self._zero = users_config(learner)["zero_optimization"]

    def estimate(self, tokens: int, frozen_models: int) -> Estimate:
        """`tokens` are those of a micro-batch. A frozen model counts as the policy's size."""
        stages = [self._stage(n, tokens, frozen_models) for n in range(self._learner.pp_size)]
        memory = max(stages, key=lambda parts: sum(parts.values()))
        offloads = {"optimizer": "offload_optimizer", "gradients": "offload_optimizer"}
        offloads["weights"] = "offload_param"
        away = [k for k, key in offloads.items() if self._zero.get(key, {}).get("device") == "cpu"]
        total = sum(weight.size for weight in self._weights)
        trained = sum(weight.size for weight in self._weights if weight.is_trained)
        saved = trained if self._model.use_peft else total
        return Estimate(
            parameters=total,
            trained_parameters=trained,
            memory={name: round(size) * (name not in away) for name, size in memory.items()},
            offloaded=round(sum(memory[name] for name in away)),
            sampler_weights=total * self._width,
            published=4 * trained if self._model.use_peft else total * self._width,
            checkpoint=4 * saved + 8 * trained,
            between_ranks=round(sum(map(self._traffic, self._weights)) / self._learner.pp_size),
        )

    def _place(self, names: list[str], weight: Any) -> _Weight:
        layout, name = self._learner, names[0]
        sees = self._family is not None and bool(re.match(self._family.tower, name))
        layer = int(found[1]) if not sees and (found := _LAYER.search(name)) else None
        if layer is not None:
            stages = {layer * layout.pp_size // self._text.num_hidden_layers}
        else:
            stages = {0 if sees or "embed" in each else layout.pp_size - 1 for each in names}
        split = layout.tp_size if not sees and _MATRIX.search(name) else 1
        sharers = layout.replicas * layout.cp_size
        if ".experts." in name and ".lora_" not in name:
            split, sharers = layout.tp_size * layout.ep_size, sharers // layout.ep_size
        return _Weight(
            weight.numel(), weight.requires_grad, layer, frozenset(stages), split, sharers
        )

    def _stage(self, stage: int, tokens: int, frozen_models: int) -> dict[str, float]:
        weights = [weight for weight in self._weights if stage in weight.stages]
        kept = [self._kept(weight) for weight in weights]
        parts = ("weights", "gradients", "optimizer")
        memory = {name: sum(each[place] for each in kept) for place, name in enumerate(parts)}
        frozen = sum(w.size / w.split / w.sharers for w in weights) * self._width
        return memory | {
            "reference": frozen * frozen_models,
            "weights in use": self._in_use(weights),
            "activations": self._activations(stage, tokens),
            "logits": self._logits(tokens) * (stage == self._learner.pp_size - 1),
        }

    def _kept(self, weight: _Weight) -> tuple[float, float, float]:
        """Return the bytes of a weight, of its gradient and of the optimizer's state for it."""
        whole, trains = weight.size / weight.split, weight.is_trained
        part = whole / weight.sharers
        if not self._zero:
            width = self._width if self._model.use_peft and not trains else 4
            return part * width, 4 * part * trains, 8 * part * trains
        stage = self._zero["stage"]
        gradient = 4 * part if stage > 1 else self._width * whole
        return self._width * (part if stage == 3 else whole), gradient * trains, 12 * part * trains

    def _in_use(self, weights: list[_Weight]) -> float:
        """Gathered or cast copies: two layers at once, and all that is outside the layers."""
        if self._zero.get("stage") in (1, 2):
            return 0
        if not self._learner.is_distributed:
            casts = self._width < 4 and not self._model.use_peft
            return sum(weight.size for weight in weights) * self._width * casts
        by_layer: dict[int | None, float] = {}
        for weight in weights:
            size = weight.size / weight.split * self._width * (1 + weight.is_trained)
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
        layer = 16 * hidden + (2 * hidden + split) * self._width
        kept = hidden * self._width if layout.gradient_checkpointing else layer
        layers = text.num_hidden_layers // layout.pp_size * (layout.pp_size - stage)
        return float(
            tokens / layout.cp_size * (kept * layers * (not layout.activation_offloading) + layer)
        )

    def _logits(self, tokens: int) -> float:
        lines = min(tokens, self._learner.loss_seq_chunk_size)
        return float(3 * 4 * lines * self._text.vocab_size / self._learner.tp_size)

    def _traffic(self, weight: _Weight) -> float:
        remote = weight.size / weight.split * (1 - 1 / weight.sharers)
        gathers = 2 if self._zero.get("stage", 3) == 3 else 0
        return remote * (gathers * self._width + 4 * weight.is_trained)

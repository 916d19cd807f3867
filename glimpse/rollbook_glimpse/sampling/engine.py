"""Loading the predictor beside the model, and choosing where each group's mask comes from."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from rollbook_core.data.rows import BadRowError
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.images import Read, no_blobs
from rollbook_core.types import Ids, MediaItem, Sampling, Split, Task, Weights
from rollbook_core.weights.checksums import Checksums
from rollbook_glimpse.design import predictor_in
from rollbook_glimpse.masks import Box, box_mask, boxes_of, select
from rollbook_glimpse.pruned_model import PrunedCausalLM
from rollbook_glimpse.sampling.prefill import PrunedBatch, PrunedRequest
from rollbook_glimpse.settings import glimpse_of
from rollbook_sampler.engines import Generation, Generator, UnusableTaskError
from rollbook_sampler.engines.transformers.engine import TransformersEngine
from rollbook_sampler.engines.transformers.policy import Policy

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class GlimpsePolicy(Policy):
    lm: PrunedCausalLM

    def __init__(self, folder: Path, settings: ModelSettings, read: Read = no_blobs) -> None:
        self.glimpse, self._read = glimpse_of(settings), read
        super().__init__(folder, settings, read)
        # Version 0's, which its folder may have lost by the time a run rolls back to it.
        self._first_predictor = {k: v.clone() for k, v in self.lm.predictor.state_dict().items()}

    def load(self, version: int, weights: Weights | None) -> None:
        # A version holds no model: only a predictor, with or without an adapter.
        super().load(version, weights if weights and weights.kind == "lora" else None)
        if weights:
            self.lm.predictor.load(predictor_in(weights.folder))
        else:
            self.lm.predictor.load_state_dict(self._first_predictor)

    def differing(self, weights: Weights | None) -> list[str]:
        if weights is None:
            return []
        predictor = self.lm.predictor
        saved = Checksums.of(predictor.read(predictor_in(weights.folder)).items(), torch.float32)
        in_adapter = super().differing(weights) if weights.kind == "lora" else []
        return saved.differing(predictor.state_dict()) + in_adapter

    def _lm_for(self, model: "PreTrainedModel") -> PrunedCausalLM:
        return PrunedCausalLM.from_model(model, self._base, self._settings, self._read)


class GlimpseEngine(TransformersEngine):
    """By itself it prunes as in evaluation: by the predictor, within `max_remain_ratio`."""

    policy_class, batch_class = GlimpsePolicy, PrunedBatch
    _policy: GlimpsePolicy

    async def generate(
        self,
        prompt: Ids,
        seeds: Sequence[int],
        sampling: Sampling,
        pictures: Sequence[MediaItem] = (),
    ) -> list[Generation]:
        generator = _MaskedGenerator(
            self, self._policy, [], self._policy.glimpse.max_remain_ratio, None
        )
        return await generator.generate(prompt, seeds, sampling, pictures)

    def for_task(self, task: Task, split: Split, seed: int) -> Generator:
        if split == "eval":
            return self
        try:
            boxes, settings = boxes_of(task), self._policy.glimpse
        except BadRowError as error:  # in a task that was added after the run began
            raise UnusableTaskError(f"bad_prompt: {error}") from None
        predicts = random.Random(seed).random() < settings.gen_mask_usage_ratio
        limits = settings.gen_mask_max_ratio, settings.max_seq_length
        return _MaskedGenerator(self, self._policy, [] if predicts else boxes, *limits)


@dataclass(frozen=True)
class _MaskedGenerator:
    engine: GlimpseEngine
    policy: GlimpsePolicy
    boxes: Sequence[Box]  # with none, the predictor chooses
    cap: float | None
    max_length: int | None

    async def generate(
        self,
        prompt: Ids,
        seeds: Sequence[int],
        sampling: Sampling,
        pictures: Sequence[MediaItem] = (),
    ) -> list[Generation]:
        layout = self.policy.lm.prompt(prompt, pictures)
        predicted = partial(select, prompt=layout, settings=self.policy.glimpse, cap=self.cap)
        mask = box_mask(self.boxes, layout.grids) if self.boxes else predicted
        request = PrunedRequest(layout, seeds, sampling, mask, self.max_length)
        generations = await self.engine.complete(request)
        if request.room < 1:
            raise UnusableTaskError("prompt_too_long")
        return generations

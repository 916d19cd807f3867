"""The predictor's objective: to mark a task's boxes, and to let the model give its answer."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.demonstrations import demonstration
from rollbook_core.models.hub import model_folder
from rollbook_core.models.lora import adapters_off
from rollbook_core.models.prefix_tree import pack
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import Ids, derive_seed
from rollbook_glimpse.boxes import box_mask, boxes_of
from rollbook_glimpse.passes import Opening
from rollbook_glimpse.pruned_model import Glimpsed
from rollbook_glimpse.selection import Prompt
from rollbook_glimpse.settings import GlimpseObjectiveSettings, glimpse_of
from rollbook_glimpse.training.losses import box_metrics, loc_losses
from rollbook_glimpse.training.policy import GlimpsePolicy
from rollbook_learner.engines.logprobs import PackedBatch, token_logprobs
from rollbook_learner.examples import PLAIN, Example


@dataclass(frozen=True, eq=False)
class _Lesson:
    prompt: Prompt
    answer: Ids  # the task's own, never a sampled one
    target: Tensor | None  # from the task's boxes, whatever mask the rollouts had
    seed: int


class Teacher:
    def __init__(
        self,
        policy: GlimpsePolicy,
        objective: GlimpseObjectiveSettings,
        seed: int,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._model, self._dropout = policy.settings, glimpse_of(policy.settings).le_dropout_prob
        self._engine, self._network = policy.engine, policy.engine.network
        self._objective, self._seed, self._template_kwargs = objective, seed, template_kwargs
        self._loc_weight, self._le_weight = objective.predictor_weights

    def teach(
        self, examples: Sequence[Example], budget: int, check: Callable[[], None]
    ) -> dict[str, float]:
        """Add the gradient of a lesson for each group. Return the loss and the metrics."""
        lessons = [self._lesson(each) for each in {e.group.id: e for e in examples}.values()]
        sums, logits = Counter[str](), dict[_Lesson, Tensor]()
        rows = [[np.concatenate([each.prompt.tokens, each.answer])] for each in lessons]
        # It spans the backward pass, where gradient checkpointing runs the layers again.
        with adapters_off(self._engine.model):
            for members in pack(rows, budget):
                check()
                some = [lessons[number] for number, _ in members]
                with self._engine.computing():
                    opening = Opening(self._network, [each.prompt for each in some])
                    answers = [each.answer for each in some if self._le_weight]
                    seen = self._network.glimpse(opening, answers, self._noise(some))
                    shares = self._loc(seen, some, lessons) | self._le(seen, opening, some, lessons)
                if shares and (loss := self._total(shares)).requires_grad:
                    loss.backward()
                    sums.update({k: v.item() for k, v in (shares | {"loss": loss}).items()})
                logits |= {own: z[-1].detach() for own, z in zip(some, seen.logits, strict=True)}
        return {"loss": 0.0} | sums | _mask_metrics(logits)

    def _lesson(self, example: Example) -> _Lesson:
        group, trajectory = example.group, example.record.trajectory
        row = trajectory.rows[-1].as_trained()
        start = row.turns[-1][0].start
        prompt = self._network.prompt(row.tokens[:start], trajectory.pictures)
        answer = row.tokens[:0]
        if self._le_weight:
            written = row
            if trajectory.origin != "given":
                written = demonstration(group.task, self._tokenizer, None).rows[-1]
            if (last := written.turns[-1][0]).state != "dropped":  # as a weight of 0 makes it
                answer = written.tokens[last.start :]
        target = None
        if boxes := boxes_of(group.task):
            target = torch.tensor(box_mask(boxes, prompt.grids), device=self._network.device)
        seed = derive_seed(self._seed, "dropout", group.position, group.epoch)
        return _Lesson(prompt, answer, target, seed)

    def _noise(self, lessons: list[_Lesson]) -> Tensor:
        """Each lesson has its own stream, so that the gradient does not depend on the packing."""
        shape = self._network.predictor.learnable_embeddings.shape
        draws = np.stack([np.random.default_rng(each.seed).random(shape) for each in lessons])
        factors = (draws >= self._dropout) / (1 - self._dropout)
        return torch.tensor(factors, dtype=torch.float32, device=self._network.device)

    def _loc(self, seen: Glimpsed, some: list[_Lesson], every: list[_Lesson]) -> dict[str, Tensor]:
        losses = [
            loc_losses(logits, lesson.target.float(), self._objective)
            for lesson, logits in zip(some, seen.logits, strict=True)
            if lesson.target is not None and self._loc_weight
        ]
        count = sum(lesson.target is not None for lesson in every)
        by_head = torch.stack(losses).sum(0) / count if losses else ()
        return {f"loc_loss_{number}": loss for number, loss in enumerate(by_head)}

    def _le(
        self, seen: Glimpsed, opening: Opening, some: list[_Lesson], every: list[_Lesson]
    ) -> dict[str, Tensor]:
        if not any(len(lesson.answer) for lesson in some):
            return {}
        targets = np.concatenate([lesson.answer for lesson in some])
        lines = np.arange(len(targets))
        work = PackedBatch(opening.tree, PLAIN, lines, targets, lines)
        # A lesson with no answer still has the state that would predict its first token.
        pairs = zip(seen.states, some, strict=True)
        states = torch.cat([own[: len(lesson.answer)] for own, lesson in pairs])
        logprobs, _ = token_logprobs(self._network, work, states, self._engine.chunk_size)
        count = sum(len(lesson.answer) for lesson in every)
        return {"le_loss": -self._le_weight * logprobs.sum() / count}

    def _total(self, shares: dict[str, Tensor]) -> Tensor:
        weighted = [v if name == "le_loss" else self._loc_weight * v for name, v in shares.items()]
        return torch.stack(weighted).sum()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(
            model_folder(self._model),
            trust_remote_code=self._model.trust_remote_code,
            template_kwargs=self._template_kwargs,
        )


def _mask_metrics(logits: dict[_Lesson, Tensor]) -> dict[str, float]:
    shares = [(each > 0).float().mean().item() for each in logits.values() if len(each)]
    metrics = {"kept_share": float(np.mean(shares))} if shares else {}
    pairs = [
        torch.stack([z > 0, own.target]) for own, z in logits.items() if own.target is not None
    ]
    return metrics | (box_metrics(*torch.cat(pairs, 1)) if pairs else {})

"""The predictor's objective: to mark a task's boxes, and to let the model give its answer.

The box loss (`loc`) compares the predictor's logits with the tokens that the boxes cover, by Dice
and binary cross-entropy. The answer loss (`le`) is the cross-entropy of the task's answer after the
glimpse tokens, with nothing pruned. Each group gives one sample, whatever its rollouts were.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.demonstrations import demonstration
from rollbook_core.models.hub import model_folder
from rollbook_core.models.lora import adapters_off
from rollbook_core.models.prefix_tree import pack
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import PLAIN, Ids, derive_seed
from rollbook_glimpse.layerwise import PromptForward
from rollbook_glimpse.masks import Prompt, box_mask, boxes_of
from rollbook_glimpse.pruned_model import GlimpseOutput
from rollbook_glimpse.settings import GlimpseObjectiveSettings, glimpse_of
from rollbook_glimpse.training.policy import GlimpsePolicy
from rollbook_learner.engines.logprobs import PackedBatch, token_logprobs
from rollbook_learner.examples import Example

_SMOOTHING = 1e-6


def dice(logits: Tensor, target: Tensor) -> Tensor:
    probs = logits.sigmoid()
    overlap, total = (probs * target).sum(-1), probs.sum(-1) + target.sum(-1)
    return 1 - (2 * overlap + _SMOOTHING) / (total + _SMOOTHING)


def bce(logits: Tensor, target: Tensor) -> Tensor:
    by_token = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, target.expand_as(logits), reduction="none"
    )
    return by_token.mean(-1)


def loc_losses(logits: Tensor, target: Tensor, settings: GlimpseObjectiveSettings) -> Tensor:
    """From [heads, tokens] logits to a loss for each head."""
    if settings.loc_loss_class != "MaskLoss":
        return (dice if settings.loc_loss_class == "DiceLoss" else bce)(logits, target)
    overlap = settings.loc_dice_weight * dice(logits, target)
    return overlap + settings.loc_bce_weight * bce(logits, target)


def box_metrics(predicted: Tensor, target: Tensor) -> dict[str, float]:
    """Both hold the tokens of all images, so that the counts are pooled."""
    hits, said, wanted = (int(each.sum()) for each in (predicted & target, predicted, target))
    shares = {
        "box/precision": (hits, said),
        "box/recall": (hits, wanted),
        "box/f1": (2 * hits, said + wanted),
        "box/iou": (hits, said + wanted - hits),
    }
    return {name: part / whole if whole else 0.0 for name, (part, whole) in shares.items()}


@dataclass(frozen=True, eq=False)
class _Sample:
    prompt: Prompt
    answer: Ids  # the task's own, never a sampled one
    target: Tensor | None  # from the task's boxes, whatever mask the rollouts had
    seed: int


class PredictorObjective:
    def __init__(
        self,
        policy: GlimpsePolicy,
        objective: GlimpseObjectiveSettings,
        seed: int,
        template_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        self._model, self._dropout = policy.settings, glimpse_of(policy.settings).le_dropout_prob
        self._engine, self._lm = policy.engine, policy.engine.lm
        self._objective, self._seed, self._template_kwargs = objective, seed, template_kwargs
        self._loc_weight, self._le_weight = objective.predictor_weights

    def accumulate_gradients(
        self, examples: Sequence[Example], budget: int, check_stop: Callable[[], None]
    ) -> dict[str, float]:
        """Add the gradient of a sample for each group. Return the loss and the metrics."""
        samples = [self._sample(each) for each in {e.group.id: e for e in examples}.values()]
        sums, logits = Counter[str](), dict[_Sample, Tensor]()
        rows = [[np.concatenate([each.prompt.tokens, each.answer])] for each in samples]
        # It spans the backward pass, where gradient checkpointing runs the layers again.
        with adapters_off(self._engine.model):
            for members in pack(rows, budget):
                check_stop()
                batch = [samples[number] for number, _ in members]
                with self._engine.computing():
                    prompt_pass = PromptForward(self._lm, [each.prompt for each in batch])
                    answers = [each.answer for each in batch if self._le_weight]
                    output = self._lm.glimpse(prompt_pass, answers, self._dropout_mask(batch))
                    shares = self._box_losses(output, batch, samples)
                    shares |= self._answer_loss(output, prompt_pass, batch, samples)
                if shares and (loss := self._total(shares)).requires_grad:
                    loss.backward()
                    sums.update({k: v.item() for k, v in (shares | {"loss": loss}).items()})
                for sample, by_head in zip(batch, output.logits, strict=True):
                    logits[sample] = by_head[-1].detach()
        return {"loss": 0.0} | sums | _mask_metrics(logits)

    def _sample(self, example: Example) -> _Sample:
        group, trajectory = example.group, example.record.trajectory
        row = trajectory.rows[-1].as_trained()
        start = row.turns[-1][0].start
        prompt = self._lm.prompt(row.tokens[:start], trajectory.pictures)
        answer = row.tokens[:0]
        if self._le_weight:
            written = row
            if trajectory.origin != "given":
                written = demonstration(group.task, self._tokenizer, None).rows[-1]
            if (last := written.turns[-1][0]).state != "dropped":  # as a weight of 0 makes it
                answer = written.tokens[last.start :]
        target = None
        if boxes := boxes_of(group.task):
            target = torch.tensor(box_mask(boxes, prompt.grids), device=self._lm.device)
        seed = derive_seed(self._seed, "dropout", group.position, group.epoch)
        return _Sample(prompt, answer, target, seed)

    def _dropout_mask(self, samples: list[_Sample]) -> Tensor:
        """Each sample has its own stream, so that the gradient does not depend on the packing."""
        shape = self._lm.predictor.learnable_embeddings.shape
        draws = np.stack([np.random.default_rng(each.seed).random(shape) for each in samples])
        factors = (draws >= self._dropout) / (1 - self._dropout)
        return torch.tensor(factors, dtype=torch.float32, device=self._lm.device)

    def _box_losses(
        self, output: GlimpseOutput, batch: list[_Sample], all_samples: list[_Sample]
    ) -> dict[str, Tensor]:
        losses = [
            loc_losses(logits, sample.target.float(), self._objective)
            for sample, logits in zip(batch, output.logits, strict=True)
            if sample.target is not None and self._loc_weight
        ]
        count = sum(sample.target is not None for sample in all_samples)
        by_head = torch.stack(losses).sum(0) / count if losses else ()
        return {f"loc_loss_{number}": loss for number, loss in enumerate(by_head)}

    def _answer_loss(
        self,
        output: GlimpseOutput,
        prompt_pass: PromptForward,
        batch: list[_Sample],
        all_samples: list[_Sample],
    ) -> dict[str, Tensor]:
        if not any(len(sample.answer) for sample in batch):
            return {}
        targets = np.concatenate([sample.answer for sample in batch])
        rows = np.arange(len(targets))
        packed = PackedBatch(prompt_pass.tree, PLAIN, rows, targets, rows)
        # A sample with no answer still has the state that would predict its first token.
        pairs = zip(output.states, batch, strict=True)
        states = torch.cat([own[: len(sample.answer)] for own, sample in pairs])
        logprobs, _ = token_logprobs(self._lm, packed, states, self._engine.chunk_size)
        count = sum(len(sample.answer) for sample in all_samples)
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


def _mask_metrics(logits: dict[_Sample, Tensor]) -> dict[str, float]:
    shares = [(each > 0).float().mean().item() for each in logits.values() if len(each)]
    metrics = {"kept_share": float(np.mean(shares))} if shares else {}
    pairs = [
        torch.stack([each > 0, own.target])
        for own, each in logits.items()
        if own.target is not None
    ]
    return metrics | (box_metrics(*torch.cat(pairs, 1)) if pairs else {})

"""A step under pruning. Without an adapter it fits the predictor, and scores no rollout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollbook_core.models.agreement import TOLERANCE
from rollbook_core.types import Ids, MediaItem, Probe
from rollbook_glimpse.passes import Sequel
from rollbook_glimpse.pruned_model import GlimpseNetwork, PrunedTree
from rollbook_glimpse.selection import Prompt
from rollbook_glimpse.training.policy import GlimpsePolicy
from rollbook_glimpse.training.teacher import Teacher
from rollbook_learner.engines.logprobs import Pass
from rollbook_learner.examples import Example
from rollbook_learner.objectives.objective import Objective
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.packing import Part
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import MiniBatch, Trainer


class GlimpseTrainer(Trainer):
    def __init__(
        self,
        policy: GlimpsePolicy,
        objective: ObjectiveSettings,
        settings: LearnerSettings,
        should_stop: Callable[[], bool] = lambda: False,
        seed: int = 0,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(policy, objective, settings, should_stop)
        self._network, self._adapts = policy.holder.network, policy.settings.use_peft
        teaches = any(objective.predictor_weights)
        self._teacher = Teacher(policy, objective, seed, template_kwargs) if teaches else None
        self._network.predictor.requires_grad_(teaches)

    def probe(self, tokens: Ids, pictures: tuple[MediaItem, ...] = ()) -> Probe:
        with self._holder.autocast():
            scores = self._network.score(tokens, pictures)
        return Probe(tokens.tolist(), scores.tolist(), TOLERANCE[self._holder.dtype], pictures)

    def _pack(self, examples: list[Example]) -> MiniBatch:
        batch = super()._pack(examples)
        for part in batch.parts if self._adapts else ():
            [whole] = part.passes  # only pairs, which are refused, have several
            part.passes = [_pruned(whole, part.examples, self._network)]
        return batch

    def _accumulate(self, batch: MiniBatch, objective: Objective) -> dict[str, float]:
        examples = [example for part in batch.parts for example in part.examples]
        if self._adapts:
            sums = super()._accumulate(batch, objective.itemised()) | _mask_metrics(examples)
        else:
            self._holder.clear_gradients()
            sums = {"loss": 0.0}
        if self._teacher is None:
            return sums
        taught = self._teacher.teach(examples, self._budget(examples), self._check_stop)
        return taught | sums | {"loss": sums["loss"] + taught["loss"]}

    def _check_agreement(self, parts: list[Part]) -> dict[str, float]:
        return super()._check_agreement(parts) if self._adapts else {}


def _pruned(whole: Pass, examples: Sequence[Example], network: GlimpseNetwork) -> Pass:
    """Return the pass that scores the same tokens as they were sampled, under the stored masks."""
    numbers: dict[tuple[bytes, bytes], int] = {}
    prompts, survivors, tails = list[Prompt](), [], []
    for example in examples:
        trajectory, start = example.record.trajectory, example.turn_starts[0]
        prompt = network.prompt(example.tokens[:start], trajectory.pictures)
        pruning = trajectory.rows[0].pruning
        left = prompt.survivors(pruning.kept if pruning else None)
        if (key := (prompt.tokens.tobytes(), left.tobytes())) not in numbers:
            numbers[key] = len(prompts)
            prompts.append(prompt)
            survivors.append(left)
        tails.append((numbers[key], example.tokens[start:-1]))
    sequel = Sequel.of(survivors, tails)
    pairs = zip(examples, sequel.tree.paths, strict=True)
    # Counted from the row's end, which pruning leaves alone.
    nodes = np.concatenate([path[each.positions - len(each.tokens)] for each, path in pairs])
    tree = PrunedTree(**vars(sequel.tree), prompts=prompts, sequel=sequel)
    return replace(whole, tree=tree, nodes=nodes, sites=nodes)


def _mask_metrics(examples: list[Example]) -> dict[str, float]:
    masks = [mask for each in examples if (mask := each.record.trajectory.rows[0].pruning)]
    shares = {
        "kept_share": [mask.kept.mean() for mask in masks],
        "predicted_masks": [mask.source == "predictor" for mask in masks],
    }
    return {name: float(np.mean(values)) for name, values in shares.items() if masks}

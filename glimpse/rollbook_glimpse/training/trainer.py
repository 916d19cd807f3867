"""A step under pruning. Without an adapter it fits the predictor, and scores no rollout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from rollbook_core.models.distribution import TOLERANCE
from rollbook_core.types import Ids, MediaItem, Probe
from rollbook_glimpse.layerwise import ContinuationTree
from rollbook_glimpse.masks import Prompt
from rollbook_glimpse.pruned_model import PrunedCausalLM, PrunedTree
from rollbook_glimpse.settings import GlimpseObjectiveSettings
from rollbook_glimpse.training.objective import PredictorObjective
from rollbook_glimpse.training.policy import GlimpsePolicy
from rollbook_learner.engines.logprobs import PackedBatch
from rollbook_learner.examples import Example
from rollbook_learner.job import LearnerJob
from rollbook_learner.objectives.algorithm import REFERENCE, Loss, LossInputs, Update
from rollbook_learner.objectives.policy_gradient import PolicyGradient, k3
from rollbook_learner.packing import MicroBatch
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import MiniBatch, Trainer


class GlimpseTrainer(Trainer):
    policy_class = GlimpsePolicy
    always_probes_a_picture = True  # only a picture shows whether the predictor was loaded

    def __init__(
        self,
        policy: GlimpsePolicy,
        objective: GlimpseObjectiveSettings,
        settings: LearnerSettings,
        should_stop: Callable[[], bool] = lambda: False,
        seed: int = 0,
        template_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(policy, objective, settings, should_stop)
        self._lm, self._trains_adapter = policy.engine.lm, policy.settings.use_peft
        trains_predictor = any(objective.predictor_weights)
        self._predictor_objective = None
        if trains_predictor:
            self._predictor_objective = PredictorObjective(policy, objective, seed, template_kwargs)
        self._lm.predictor.requires_grad_(trains_predictor)

    @classmethod
    def _for_job(cls, policy: Policy, job: LearnerJob, should_stop: Callable[[], bool]) -> Self:
        assert isinstance(policy, GlimpsePolicy)
        assert isinstance(job.objective, GlimpseObjectiveSettings)
        return cls(policy, job.objective, job.settings, should_stop, job.seed, job.template_kwargs)

    def probe(self, tokens: Ids, pictures: tuple[MediaItem, ...] = ()) -> Probe:
        with self._engine.autocast():
            scores = self._lm.score(tokens, pictures)
        return Probe(tokens.tolist(), scores.tolist(), TOLERANCE[self._engine.dtype], pictures)

    def _pack(self, examples: list[Example]) -> list[MicroBatch]:
        batches = super()._pack(examples)
        for batch in batches if self._trains_adapter else ():
            [whole] = batch.packed  # only pairs, which are refused, have several
            batch.packed = [_pruned(whole, batch.examples, self._lm)]
        return batches

    def _accumulate_gradients(self, batch: MiniBatch) -> dict[str, float]:
        examples = [example for each in batch.micro_batches for example in each.examples]
        if self._trains_adapter:
            sums = super()._accumulate_gradients(batch) | _mask_metrics(examples)
        else:
            self._engine.clear_gradients()
            sums = {"loss": 0.0}
        if self._predictor_objective is None:
            return sums
        predictor_metrics = self._predictor_objective.accumulate_gradients(
            examples, self._budget(examples), self._check_stop
        )
        return predictor_metrics | sums | {"loss": sums["loss"] + predictor_metrics["loss"]}

    def _compute_loss(self, inputs: LossInputs, update: Update) -> Loss:
        """Also report the KL term and the rest of the loss apart, as the paper does."""
        algorithm = self._algorithm
        assert isinstance(algorithm, PolicyGradient)
        loss, metrics = algorithm.compute_loss(inputs, update)
        logprobs = inputs.logprobs.detach()
        kl = k3(logprobs, inputs.frozen_logprobs.get(REFERENCE, logprobs))
        kl_coef = update.value(algorithm.options.kl_coef)
        term = kl_coef * algorithm.aggregate(kl, inputs.rows, update)
        return Loss(loss, metrics | {"kd_loss": term, "reward_loss": loss.detach() - term})

    def _check_agreement(self, batches: list[MicroBatch]) -> dict[str, float]:
        return super()._check_agreement(batches) if self._trains_adapter else {}


def _pruned(whole: PackedBatch, examples: Sequence[Example], lm: PrunedCausalLM) -> PackedBatch:
    """Return the batch that scores the same tokens as they were sampled, under the stored masks."""
    numbers: dict[tuple[bytes, bytes], int] = {}
    prompts, survivors, tails = list[Prompt](), [], []
    for example in examples:
        trajectory, start = example.record.trajectory, example.turn_starts[0]
        prompt = lm.prompt(example.tokens[:start], trajectory.pictures)
        pruning = trajectory.rows[0].pruning
        left = prompt.survivors(pruning.kept if pruning else None)
        if (key := (prompt.tokens.tobytes(), left.tobytes())) not in numbers:
            numbers[key] = len(prompts)
            prompts.append(prompt)
            survivors.append(left)
        tails.append((numbers[key], example.tokens[start:-1]))
    continuation = ContinuationTree.of(survivors, tails)
    pairs = zip(examples, continuation.tree.paths, strict=True)
    # Counted from the row's end, which pruning leaves alone.
    nodes = np.concatenate([path[each.positions - len(each.tokens)] for each, path in pairs])
    tree = PrunedTree(**vars(continuation.tree), prompts=prompts, continuation=continuation)
    return replace(whole, tree=tree, nodes=nodes, logit_keys=nodes)


def _mask_metrics(examples: list[Example]) -> dict[str, float]:
    masks = [mask for each in examples if (mask := each.record.trajectory.rows[0].pruning)]
    shares = {
        "kept_share": [mask.kept.mean() for mask in masks],
        "predicted_masks": [mask.source == "predictor" for mask in masks],
    }
    return {name: float(np.mean(values)) for name, values in shares.items() if masks}

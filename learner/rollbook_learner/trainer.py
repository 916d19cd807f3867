"""One training step on a batch of groups that have their advantages. It never sees the store.

The groups' rows become examples, which are split into mini-batches, one for each optimizer
update, and packed into micro-batches. The train engine scores each micro-batch's tokens, and the
algorithm turns those log-probs into a loss.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from rollbook_core.errors import AgreementError
from rollbook_core.models.distribution import ADVICE, TOLERANCE, mean_gap
from rollbook_core.models.vision.images import Read
from rollbook_core.types import Ids, MediaItem, Probe
from rollbook_learner.engines.local import TrainEngine
from rollbook_learner.engines.logprobs import PackedBatch
from rollbook_learner.examples import Example, count_long_turns, examples_of
from rollbook_learner.objectives.algorithm import Loss, LossInputs, TeacherInputs, Update
from rollbook_learner.objectives.masks import drift
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.packing import MicroBatch, largest_tree, micro_batches_of_rank, token_budget
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.policy import Policy
from rollbook_learner.routing import Routing
from rollbook_learner.schedules import learning_rate
from rollbook_learner.settings import LearnerSettings
from rollbook_storage.queues.groups import Group

if TYPE_CHECKING:
    from rollbook_learner.job import LearnerJob

NOTHING_TO_TRAIN, NOT_FINITE = "nothing_to_train", "non_finite_gradient"
# Rounding can move a token across the edge of top-p or top-k, which changes that position a lot.
_SPARED_UNDER_TRUNCATION = 0.1


class StepInterruptedError(Exception):
    """The step was given up before it changed any weight."""


@dataclass(frozen=True)
class StepOutcome:
    loss: float | None = None
    trained_tokens: int = 0
    max_staleness: int = 0
    skip_reason: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class MiniBatch:
    micro_batches: list[MicroBatch]  # this rank's
    update: Update  # with every rank's totals


class Trainer:
    """With several ranks, each is given the whole batch and returns the same outcome."""

    policy_class: ClassVar[type[Policy]] = Policy
    always_probes_a_picture: ClassVar[bool] = False  # even if the vision modules are frozen

    def __init__(
        self,
        policy: Policy,
        objective: ObjectiveSettings,
        settings: LearnerSettings,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self.policy, self._objective, self._settings = policy, objective, settings
        self._algorithm = objective.algorithm
        self._engine, self._ranks, self._should_stop = policy.engine, policy.ranks, should_stop
        # The next step's rollouts, or the weights that sampled them, may be from a run in bfloat16.
        self.inherits_rounding = False
        self._weights_changed = False
        context = getattr(policy.lm.config, "max_position_embeddings", None)
        self.max_tokens = min(filter(None, [settings.max_tokens, context]), default=None)
        for engine in policy.engines:
            engine.chunk_size = settings.loss_seq_chunk_size
            engine.offloads = settings.activation_offloading
        self._routing = Routing(
            policy.engine,
            replays=policy.settings.routing_replay,
            reports_load=settings.output_router_logits,
        )

    @classmethod
    def load(
        cls,
        job: "LearnerJob",
        *,
        checkpoint: Path | None,
        read: Read,
        ranks: Ranks,
        should_stop: Callable[[], bool],
    ) -> Self:
        policy = cls.policy_class(
            job.model,
            job.settings,
            job.seed,
            frozen_models=job.frozen_models,
            checkpoint=checkpoint,
            read=read,
            ranks=ranks,
        )
        return cls._for_job(policy, job, should_stop)

    @classmethod
    def _for_job(cls, policy: Policy, job: "LearnerJob", should_stop: Callable[[], bool]) -> Self:
        return cls(policy, job.objective, job.settings, should_stop)

    def train_step(
        self, groups: Sequence[Group], step: int, ages: Mapping[int, int]
    ) -> StepOutcome:
        """Take the step that follows `step`. `ages` says how many steps old each version is."""
        dtype = torch.bfloat16 if self.inherits_rounding else self._engine.dtype
        self.max_logprob_gap = self._settings.max_logprob_gap or TOLERANCE[dtype]
        self.inherits_rounding = False
        self._routing.warn_if_unable(groups)
        every = (
            examples_of(each, self._objective, ages, self.max_tokens, replays=self._routing.replays)
            for each in groups
        )
        metrics: dict[str, float] = {"too_long_turns": count_long_turns(groups, self.max_tokens)}
        if not (by_group := [found for found in every if found]):
            return StepOutcome(skip_reason=NOTHING_TO_TRAIN, metrics=metrics)
        self._weights_changed = False
        rate = learning_rate(self._settings, step)
        mini_batches = self._mini_batches(by_group, step)
        updates = [
            self._update(batch, rate)
            for _ in range(self._settings.num_iterations)
            for batch in mini_batches
        ]
        metrics["learning_rate"] = rate
        metrics |= self._objective.scheduled_values(step, self._settings.max_steps)
        metrics |= self._routing.report()
        return _outcome([example for found in by_group for example in found], updates, metrics)

    def probe(self, tokens: Ids, pictures: tuple[MediaItem, ...] = ()) -> Probe:
        """Score a few tokens, for samplers to check the published weights by."""
        batch = MicroBatch([], [PackedBatch.over(tokens, pictures)])
        own = self._logprobs(self._engine, [batch], lambda: None)
        logprobs = self._ranks.collect(own[0].tolist() if own else [])[0]
        return Probe(tokens.tolist(), logprobs, TOLERANCE[self._engine.dtype], pictures)

    def _mini_batches(self, by_group: list[list[Example]], step: int) -> list[MiniBatch]:
        """Split groups into mini-batches, and compute what must not change between updates."""
        count, batches = min(self._settings.mini_batches, len(by_group)), []
        for start in range(count):
            examples = [example for found in by_group[start::count] for example in found]
            num_tokens = sum(len(example.positions) for example in examples)
            update = Update(num_tokens, len(examples), step, self._settings.max_steps)
            batches.append(MiniBatch(self._pack(examples), update))
        every = [each for batch in batches for each in batch.micro_batches]
        for key in self._algorithm.frozen_models():  # which route by themselves
            with self.policy.frozen(key) as engine:
                for number, logprobs in self._logprobs(engine, every, self._check_stop).items():
                    every[number].frozen_logprobs[key] = logprobs
        if self._algorithm.needs_old_logprobs:
            # The first mini-batch gets these from its own forward pass.
            later = every[len(batches[0].micro_batches) :]
            with self._routing.applied([each.packed for each in later]):
                found = self._logprobs(self._engine, later, self._check_stop)
            for number, logprobs in found.items():
                later[number].old_logprobs = logprobs
        return batches

    def _pack(self, examples: list[Example]) -> list[MicroBatch]:
        budget, whole_groups = self._budget(examples), self._algorithm.trains_on_pairs
        return micro_batches_of_rank(examples, budget, self._ranks, whole_groups)

    def _budget(self, examples: list[Example]) -> int:
        longest = max(len(example.tokens) for example in examples)
        device = self._engine.device.type
        wanted = token_budget(self._settings, device, longest, largest_tree(examples))
        return self.policy.tree_budget(wanted)

    @torch.no_grad()
    def _logprobs(
        self, engine: TrainEngine, batches: list[MicroBatch], check_stop: Callable[[], None]
    ) -> dict[int, Tensor]:
        """Return log-probs by micro-batch. Only the last stage of a pipeline has any."""
        found: dict[int, Tensor] = {}

        def keep(number: int, logprobs: Tensor, _entropies: Tensor) -> None:
            found[number] = batches[number].by_token(logprobs)[:, 0]

        engine.forward_backward([batch.packed for batch in batches], keep, check_stop)
        return found

    def _update(self, batch: MiniBatch, rate: float) -> dict[str, float]:
        """Take one optimizer step and return its metrics: none if the gradient is not finite."""
        metrics = self._accumulate_gradients(batch)
        if not self._weights_changed:
            metrics |= self._check_agreement(batch.micro_batches)
        norm = self.policy.optimizer_step(rate, self._settings.max_grad_norm)
        if not np.isfinite(norm):
            return {}
        self._weights_changed = True
        return metrics | {"grad_norm": norm}

    def _accumulate_gradients(self, batch: MiniBatch) -> dict[str, float]:
        """Run a mini-batch forward and backward, and return its loss and metrics."""
        parts: list[dict[str, float]] = []

        def loss_fn(number: int, logprobs: Tensor, entropies: Tensor) -> Tensor:
            micro_batch = batch.micro_batches[number]
            logprobs, entropies = (
                micro_batch.by_token(logprobs),
                micro_batch.by_token(entropies)[:, 0],
            )
            if not self._weights_changed:
                micro_batch.old_logprobs = logprobs[:, 0].detach()
            inputs = self._loss_inputs(micro_batch, logprobs)
            loss, metrics = self._compute_loss(inputs, batch.update)
            metrics |= {"loss": loss, "entropy": entropies.sum() / batch.update.num_tokens}
            parts.append({name: value.item() for name, value in metrics.items()})
            return loss

        self._engine.clear_gradients()
        packed = [micro_batch.packed for micro_batch in batch.micro_batches]
        with self._routing.applied(packed):
            self._engine.forward_backward(packed, loss_fn, self._check_stop)
        every = [part for found in self._ranks.collect(parts) for part in found]
        return {name: sum(part[name] for part in every) for name in every[0]}

    def _compute_loss(self, inputs: LossInputs, update: Update) -> Loss:
        return self._algorithm.compute_loss(inputs, update)

    def _loss_inputs(self, batch: MicroBatch, scores: Tensor) -> LossInputs:
        def joined(arrays: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)).to(scores)

        examples, logprobs = batch.examples, scores[:, 0]
        stored = joined([example.behaviour_logprobs for example in examples])
        was_sampled = ~stored.isnan()
        behaviour = stored.where(was_sampled, logprobs.detach())
        old = (
            None if batch.old_logprobs is None else batch.old_logprobs.where(was_sampled, behaviour)
        )
        proximal = old if self._objective.proximal == "recompute" and old is not None else behaviour
        teacher = None
        if taught := [example.teacher for example in examples if example.teacher]:
            teacher = TeacherInputs(
                joined([each.logprobs for each in taught]),
                joined([each.top_logprobs for each in taught]),
                scores[:, 1:],
            )
        lengths = torch.tensor([len(example.positions) for example in examples])
        return LossInputs(
            logprobs=logprobs,
            proximal_logprobs=proximal,
            behaviour_logprobs=behaviour,
            advantages=joined([example.advantages for example in examples]),
            ages=joined([example.ages for example in examples]),
            rows=torch.repeat_interleave(lengths).to(logprobs.device),
            frozen_logprobs=batch.frozen_logprobs,
            examples=examples,
            old_logprobs=old,
            teacher=teacher,
        )

    def _check_stop(self) -> None:
        if self._weights_changed:
            return
        if self._ranks.broadcast_object(self._ranks.is_leader and self._should_stop()):
            raise StepInterruptedError

    def _check_agreement(self, batches: list[MicroBatch]) -> dict[str, float]:
        """Measure the drift from the sampler. On tokens from these very weights, allow none."""
        own = [_sampled_logprobs(batch) for batch in batches if batch.old_logprobs is not None]
        every = [each for found in self._ranks.collect(own) for each in found]
        ours, theirs, on_policy = np.concatenate([columns for columns, _ in every], 1)
        metrics = drift(ours, theirs) if len(ours) else {}
        if not on_policy.any():
            return metrics
        ours, theirs = ours[on_policy > 0], theirs[on_policy > 0]
        truncated = any(truncated for _, truncated in every)
        gap = mean_gap(ours, theirs, _SPARED_UNDER_TRUNCATION if truncated else 0)
        if gap > self.max_logprob_gap:
            raise AgreementError(
                f"Sampler and learner disagree on tokens sampled from the learner's present "
                f"weights: their log-probs differ by {gap:.2g} a token, and "
                f"{self.max_logprob_gap:.2g} is allowed. Likely cause: the engine applies a "
                "sampling setting differently, reuses a cache from older weights, or computes in "
                f"lower precision. {ADVICE}"
            )
        return metrics | {"on_policy_gap": gap}


def _sampled_logprobs(batch: MicroBatch) -> tuple[np.ndarray, bool]:
    """Stack the learner's, the sampler's and `on_policy`. Also say if sampling was truncated."""
    assert batch.old_logprobs is not None
    theirs = np.concatenate([example.behaviour_logprobs for example in batch.examples])
    on_policy = np.concatenate([example.on_policy for example in batch.examples])
    truncated = any(example.sampling.truncates for example in batch.examples)
    counts = [example.shows_drift for example in batch.examples]
    sampled = np.repeat(counts, [len(example.positions) for example in batch.examples])
    return np.stack([batch.old_logprobs.cpu().numpy(), theirs, on_policy])[:, sampled], truncated


def _outcome(
    examples: list[Example], updates: list[dict[str, float]], metrics: dict[str, float]
) -> StepOutcome:
    metrics = metrics | {"skipped_updates": updates.count({})}
    if not any(updates):
        return StepOutcome(skip_reason=NOT_FINITE, metrics=metrics)
    for name in {name for update in updates for name in update}:
        metrics[name] = float(np.mean([update[name] for update in updates if name in update]))
    ages = np.concatenate([example.ages for example in examples])
    advantages = np.concatenate([example.advantages for example in examples])
    metrics |= {"staleness": float(ages.mean()), "advantage": float(advantages.mean())}
    return StepOutcome(metrics.pop("loss"), len(ages), int(ages.max()), None, metrics)

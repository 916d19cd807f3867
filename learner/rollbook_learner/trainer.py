"""One training step on a batch of judged groups. It knows nothing of the store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollbook_core.errors import AgreementError
from rollbook_core.models.agreement import ADVICE, TOLERANCE, mean_gap
from rollbook_core.types import Ids, MediaItem, Probe
from rollbook_learner.engines.local import TrainEngine
from rollbook_learner.engines.logprobs import Pass
from rollbook_learner.examples import Example, count_long_turns, examples_of
from rollbook_learner.objectives.losses import Tokens
from rollbook_learner.objectives.objective import Objective, Totals
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.packing import Part, deal, tokens_in_a_pass
from rollbook_learner.parallel.fit import count_experts
from rollbook_learner.policy import Policy
from rollbook_learner.routing import Routing
from rollbook_learner.schedules import learning_rate
from rollbook_learner.settings import LearnerSettings
from rollbook_storage.queues.groups import Group

NOTHING_TO_TRAIN, NOT_FINITE = "nothing_to_train", "non_finite_gradient"
# Rounding can move a token across the edge of top-p or top-k, which changes that position a lot.
_SPARED_UNDER_TRUNCATION = 0.1


class StepInterruptedError(Exception):
    """The step was given up before it changed any weight."""


@dataclass(frozen=True)
class Outcome:
    loss: float | None = None
    trained_tokens: int = 0
    max_staleness: int = 0
    skip_reason: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class MiniBatch:
    parts: list[Part]  # this rank's
    totals: Totals  # every rank's


class Trainer:
    """In a gang, every rank is given the whole batch and returns the same outcome."""

    def __init__(
        self,
        policy: Policy,
        objective: ObjectiveSettings,
        settings: LearnerSettings,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self._policy, self._objective, self._settings = policy, objective, settings
        self._holder, self._ranks, self._should_stop = policy.holder, policy.ranks, should_stop
        self._tolerance = settings.max_logprob_gap or TOLERANCE[policy.holder.dtype]
        self._weights_changed = False
        context = getattr(policy.network.config, "max_position_embeddings", None)
        self.max_tokens = min(filter(None, [settings.max_tokens, context]), default=None)
        for holder in policy.holders:
            holder.chunk_size = settings.loss_seq_chunk_size
            holder.offloads = settings.activation_offloading
        model, routes = policy.holder.model, settings.output_router_logits
        self._routing = Routing(model, count_experts(model.config)) if routes else None

    def train(self, groups: Sequence[Group], done: int, ages: Mapping[int, int]) -> Outcome:
        """Take the step after `done`. `ages` says how many steps old each policy version is."""
        every = (examples_of(group, self._objective, ages, self.max_tokens) for group in groups)
        metrics: dict[str, float] = {"too_long_turns": count_long_turns(groups, self.max_tokens)}
        if not (by_group := [found for found in every if found]):
            return Outcome(skip_reason=NOTHING_TO_TRAIN, metrics=metrics)
        self._weights_changed = False
        objective = Objective(self._objective, done, self._settings.max_steps)
        rate = learning_rate(self._settings, done)
        mini_batches = self._prepare(by_group)
        updates = [
            self._update(batch, objective, rate)
            for _ in range(self._settings.num_iterations)
            for batch in mini_batches
        ]
        metrics |= {"learning_rate": rate} | objective.scheduled()
        metrics |= self._routing.report(self._ranks) if self._routing else {}
        return _outcome([example for found in by_group for example in found], updates, metrics)

    def probe(self, tokens: Ids, pictures: tuple[MediaItem, ...] = ()) -> Probe:
        """Score a few tokens, for samplers to check the published weights by."""
        part = Part([], [Pass.over(tokens, pictures)])
        [own] = self._score(self._holder, [part], lambda: None)
        logprobs = self._ranks.collect([] if own is None else own.tolist())[0]
        return Probe(tokens.tolist(), logprobs, TOLERANCE[self._holder.dtype], pictures)

    def _prepare(self, by_group: list[list[Example]]) -> list[MiniBatch]:
        """Split groups into mini-batches, and compute what must not change between updates."""
        count = min(self._settings.mini_batches, len(by_group))
        batches = [
            self._pack([example for found in by_group[start::count] for example in found])
            for start in range(count)
        ]
        if self._objective.needs_reference:
            parts = [part for batch in batches for part in batch.parts]
            with self._policy.reference() as reference:
                for part, found in zip(parts, self._score(reference, parts), strict=True):
                    part.reference = found
        if self._objective.proximal == "recompute":
            # The first mini-batch gets these from its own forward pass.
            parts = [part for batch in batches[1:] for part in batch.parts]
            for part, found in zip(parts, self._score(self._holder, parts), strict=True):
                part.before = found
        return batches

    def _pack(self, examples: list[Example]) -> MiniBatch:
        budget, whole = self._budget(examples), self._objective.compares_pairs
        return MiniBatch(deal(examples, budget, self._ranks, whole), Totals.of(examples))

    def _budget(self, examples: list[Example]) -> int:
        longest = max(len(example.tokens) for example in examples)
        wanted = tokens_in_a_pass(self._settings, self._holder.device.type, longest)
        return self._policy.tree_budget(wanted)

    @torch.no_grad()
    def _score(
        self, holder: TrainEngine, parts: list[Part], check: Callable[[], None] | None = None
    ) -> list[Tensor | None]:
        """Return each part's log-probs, which only the last stage of a pipeline has."""
        found: list[Tensor | None] = [None] * len(parts)

        def take(number: int, logprobs: Tensor, _entropies: Tensor) -> None:
            found[number] = logprobs

        holder.run([part.passes for part in parts], take, check or self._check_stop)
        return found

    def _update(self, batch: MiniBatch, objective: Objective, rate: float) -> dict[str, float]:
        """Take one optimizer step, unless its loss or gradient is not finite."""
        sums = self._accumulate(batch, objective)
        if not self._weights_changed:
            sums |= self._check_agreement(batch.parts)
        norm = self._policy.update(rate, self._settings.max_grad_norm)
        if not np.isfinite(norm):
            return {}
        self._weights_changed = True
        return sums | {"grad_norm": norm}

    def _accumulate(self, batch: MiniBatch, objective: Objective) -> dict[str, float]:
        """Compute the gradient, and return the loss and the metrics."""
        shares: list[dict[str, float]] = []

        def take(number: int, logprobs: Tensor, entropies: Tensor) -> Tensor:
            part, totals = batch.parts[number], batch.totals
            if not self._weights_changed:
                part.before = logprobs.detach()
            tokens = self._tokens(part, logprobs)
            loss, metrics = objective.share(part.examples, tokens, part.reference, totals)
            metrics |= {"loss": loss, "entropy": entropies.sum() / totals.tokens}
            shares.append({name: value.item() for name, value in metrics.items()})
            return loss

        self._holder.clear_gradients()
        self._holder.run([part.passes for part in batch.parts], take, self._check_stop)
        every = [share for found in self._ranks.collect(shares) for share in found]
        return {name: sum(share[name] for share in every) for name in every[0]}

    def _check_stop(self) -> None:
        if not self._weights_changed and self._ranks.broadcast_object(
            self._ranks.leads and self._should_stop()
        ):
            raise StepInterruptedError

    def _tokens(self, part: Part, logprobs: Tensor) -> Tokens:
        examples = part.examples

        def joined(name: str) -> Tensor:
            return torch.from_numpy(_joined(examples, name)).to(logprobs)

        stored = joined("behaviour_logprobs")
        behaviour = stored.where(~stored.isnan(), logprobs.detach())
        proximal = behaviour
        if self._objective.proximal == "recompute" and part.before is not None:
            proximal = part.before.where(~stored.isnan(), behaviour)
        lengths = torch.tensor([len(example.positions) for example in examples])
        rows = torch.repeat_interleave(lengths).to(logprobs.device)
        return Tokens(logprobs, proximal, behaviour, joined("advantages"), joined("ages"), rows)

    def _check_agreement(self, parts: list[Part]) -> dict[str, float]:
        """Compare with the sampler on the tokens that it drew from these very weights."""
        own = [_fresh_logprobs(part) for part in parts if part.before is not None]
        every = [each for found in self._ranks.collect(own) for each in found]
        ours, theirs = np.concatenate([both for both, _ in every], 1)
        if not len(ours):
            return {}
        gap = mean_gap(ours, theirs, _SPARED_UNDER_TRUNCATION * any(cut for _, cut in every))
        if gap > self._tolerance:
            raise AgreementError(
                f"Sampler and learner disagree on tokens sampled from the learner's present "
                f"weights: their log-probs differ by {gap:.2g} a token, and {self._tolerance:.2g} "
                "is allowed. Likely cause: the engine applies a sampling setting differently, "
                f"reuses a cache from older weights, or computes in lower precision. {ADVICE}"
            )
        return {"on_policy_gap": gap}


def _fresh_logprobs(part: Part) -> tuple[np.ndarray, bool]:
    """Return ours above the sampler's, and whether it truncated."""
    assert part.before is not None
    both = np.stack([part.before.cpu().numpy(), _joined(part.examples, "behaviour_logprobs")])
    truncated = any(example.sampling.truncates for example in part.examples)
    return both[:, _joined(part.examples, "on_policy")], truncated


def _joined(examples: list[Example], name: str) -> np.ndarray:
    return np.concatenate([getattr(example, name) for example in examples])


def _outcome(
    examples: list[Example], updates: list[dict[str, float]], metrics: dict[str, float]
) -> Outcome:
    ages, advantages = _joined(examples, "ages"), _joined(examples, "advantages")
    metrics = metrics | {"skipped_updates": updates.count({})}
    if not any(updates):
        return Outcome(skip_reason=NOT_FINITE, metrics=metrics)
    for name in {name for update in updates for name in update}:
        metrics[name] = float(np.mean([update[name] for update in updates if name in update]))
    metrics |= {"staleness": float(ages.mean()), "advantage": float(advantages.mean())}
    return Outcome(metrics.pop("loss"), len(ages), int(ages.max()), None, metrics)

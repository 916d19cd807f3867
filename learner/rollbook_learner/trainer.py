"""One training step on a batch of judged groups. It knows nothing of the store."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollbook_core.agreement import ADVICE, TOLERANCE, mean_gap
from rollbook_core.errors import AgreementError
from rollbook_core.network import Network
from rollbook_core.records import Ids, Picture, Probe
from rollbook_learner.examples import (
    Example,
    MicroBatch,
    count_long_turns,
    examples_of,
    micro_batches,
)
from rollbook_learner.logprobs import token_logprobs
from rollbook_learner.objectives.losses import Tokens
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.objectives.shares import Objective, Totals
from rollbook_learner.policy import Policy
from rollbook_learner.schedules import learning_rate
from rollbook_learner.settings import LearnerSettings
from rollbook_storage.groups import Group

NOTHING_TO_TRAIN, NOT_FINITE = "nothing_to_train", "non_finite_gradient"
_MICRO_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}
_LARGEST_CPU_MICRO_BATCH = 2048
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


@dataclass
class _Part:
    """A micro-batch, and its log-probs from before the step's first update."""

    trees: MicroBatch
    before: Tensor | None = None
    reference: Tensor | None = None

    @property
    def examples(self) -> list[Example]:
        return [example for tree in self.trees for example in tree]


class Trainer:
    def __init__(
        self,
        policy: Policy,
        objective: ObjectiveSettings,
        settings: LearnerSettings,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self._policy, self._objective, self._settings = policy, objective, settings
        self._should_stop = should_stop
        self._tolerance = settings.max_logprob_gap or TOLERANCE[policy.dtype]
        self._weights_changed = False
        context = getattr(policy.network.config, "max_position_embeddings", None)
        self.max_tokens = min(filter(None, [settings.max_tokens, context]), default=None)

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
            self._update(parts, objective, rate)
            for _ in range(self._settings.num_iterations)
            for parts in mini_batches
        ]
        examples = [example for found in by_group for example in found]
        return _outcome(
            examples, updates, metrics | {"learning_rate": rate} | objective.scheduled()
        )

    def probe(self, tokens: Ids, pictures: tuple[Picture, ...] = ()) -> Probe:
        """Score a few tokens, for samplers to check the published weights by."""
        with self._policy.autocast():
            logprobs = self._policy.network.score(tokens, pictures)
        return Probe(tokens.tolist(), logprobs.tolist(), TOLERANCE[self._policy.dtype], pictures)

    def _prepare(self, by_group: list[list[Example]]) -> list[list[_Part]]:
        """Split groups into mini-batches, and compute what must not change between updates."""
        count = min(self._settings.mini_batches, len(by_group))
        mini_batches = [
            self._pack([example for found in by_group[start::count] for example in found])
            for start in range(count)
        ]
        with torch.no_grad():
            if self._objective.needs_reference:
                with self._policy.reference() as reference:
                    for part in (part for parts in mini_batches for part in parts):
                        part.reference = self._logprobs(reference, part.trees)[0]
            if self._objective.proximal == "recompute":
                # The first mini-batch gets these from its own forward pass.
                for part in (part for parts in mini_batches[1:] for part in parts):
                    part.before = self._logprobs(self._policy.network, part.trees)[0]
        return mini_batches

    def _pack(self, examples: list[Example]) -> list[_Part]:
        usual = _MICRO_BATCH_TOKENS[self._policy.device.type]
        # Room for several long rows, or they could share no prefix.
        longest = max(len(example.tokens) for example in examples)
        several = max(min(4 * longest, _LARGEST_CPU_MICRO_BATCH), longest + min(longest, usual))
        budget = self._policy.tree_budget(self._settings.micro_batch_tokens or max(usual, several))
        whole = self._objective.compares_pairs
        return [_Part(trees) for trees in micro_batches(examples, budget, whole_groups=whole)]

    def _update(self, parts: list[_Part], objective: Objective, rate: float) -> dict[str, float]:
        """Take one optimizer step, unless its loss or gradient is not finite."""
        totals = Totals.of([example for part in parts for example in part.examples])
        sums: dict[str, float] = defaultdict(float)
        self._policy.optimizer.zero_grad()
        for part in parts:
            for name, value in self._backward(part, objective, totals).items():
                sums[name] += value.item()
        if not self._weights_changed:
            sums |= self._check_agreement(parts)
        limit = self._settings.max_grad_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(self._policy.parameters.values(), limit).item()
        if not np.isfinite([norm, sums["loss"]]).all():
            return {}
        self._policy.update(rate)
        self._weights_changed = True
        return sums | {"grad_norm": norm}

    def _backward(self, part: _Part, objective: Objective, totals: Totals) -> dict[str, Tensor]:
        logprobs, entropies = self._logprobs(self._policy.network, part.trees)
        if not self._weights_changed:
            part.before = logprobs.detach()
        share = objective.share(part.examples, self._tokens(part, logprobs), part.reference, totals)
        share.loss.backward()
        return share.metrics | {"loss": share.loss, "entropy": entropies.sum() / totals.tokens}

    def _logprobs(self, network: Network, trees: MicroBatch) -> tuple[Tensor, Tensor]:
        if not self._weights_changed and self._should_stop():
            raise StepInterruptedError
        chunk_size = self._settings.loss_seq_chunk_size
        with self._policy.autocast():
            results = [token_logprobs(network, tree, chunk_size) for tree in trees]
        return torch.cat([result[0] for result in results]), torch.cat([r[1] for r in results])

    def _tokens(self, part: _Part, logprobs: Tensor) -> Tokens:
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

    def _check_agreement(self, parts: list[_Part]) -> dict[str, float]:
        """Compare with the sampler on the tokens that it drew from these very weights."""
        examples = [example for part in parts for example in part.examples]
        if not (fresh := _joined(examples, "on_policy")).any():
            return {}
        ours = torch.cat([part.before for part in parts if part.before is not None]).cpu().numpy()
        truncated = any(example.sampling.truncates for example in examples)
        theirs = _joined(examples, "behaviour_logprobs")
        gap = mean_gap(ours[fresh], theirs[fresh], _SPARED_UNDER_TRUNCATION * truncated)
        if gap > self._tolerance:
            raise AgreementError(
                f"Sampler and learner disagree on tokens sampled from the learner's present "
                f"weights: their log-probs differ by {gap:.2g} a token, and {self._tolerance:.2g} "
                "is allowed. Likely cause: the engine applies a sampling setting differently, "
                f"reuses a cache from older weights, or computes in lower precision. {ADVICE}"
            )
        return {"on_policy_gap": gap}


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

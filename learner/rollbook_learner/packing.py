"""Dealing an update's rows out to the ranks, so that each has about as many tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rollbook_learner.engines.logprobs import FILLER, Pass
from rollbook_learner.examples import Example, MicroBatch, micro_batches
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.settings import LearnerSettings

_MICRO_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}
_LARGEST_CPU_MICRO_BATCH = 2048


@dataclass
class Part:
    """A micro-batch, and its log-probs from before the step's first update."""

    examples: list[Example]
    passes: list[Pass]
    before: Tensor | None = None
    reference: Tensor | None = None

    @property
    def nodes(self) -> int:
        return sum(len(each.tree) for each in self.passes)


def tokens_in_a_pass(settings: LearnerSettings, device: str, longest_row: int) -> int:
    usual = _MICRO_BATCH_TOKENS[device] * settings.cp_size
    # Room for several long rows, or they could share no prefix.
    several = min(4 * longest_row, _LARGEST_CPU_MICRO_BATCH)
    return settings.micro_batch_tokens or max(usual, several, longest_row + min(longest_row, usual))


def deal(examples: Sequence[Example], budget: int, ranks: Ranks, whole_groups: bool) -> list[Part]:
    """Return this rank's micro-batches. Every rank gets as many, each with as many passes."""
    replica = ranks.replica
    parts = [
        Part([example for tree in trees for example in tree], [Pass.of(tree) for tree in trees])
        for trees in _even_batches(examples, budget, ranks, whole_groups)
    ]
    if replica.size == 1:
        return parts
    # A round lasts as long as its largest part, so parts of a size go together.
    parts.sort(key=lambda part: -part.nodes)
    parts += [Part([], []) for _ in range(-len(parts) % replica.size)]
    own = []
    for number, start in enumerate(range(0, len(parts), replica.size)):
        together = parts[start : start + replica.size][:: -1 if number % 2 else 1]
        own.append(part := together[replica.index])
        part.passes += [FILLER] * (max(len(each.passes) for each in together) - len(part.passes))
    return own


def _even_batches(
    examples: Sequence[Example], budget: int, ranks: Ranks, whole_groups: bool
) -> list[MicroBatch]:
    """Pack with the smallest budget that takes no more rounds, and fills any pipeline."""

    def packed(size: int) -> list[MicroBatch]:
        return micro_batches(examples, size, whole_groups=whole_groups)

    batches, replicas = packed(budget), ranks.replica.size
    if replicas == ranks.pp.size == 1:
        return batches
    rounds = max(-(-len(batches) // replicas), 2 * ranks.pp.size - 1)
    return packed(
        bisect_left(range(budget), True, key=lambda n: len(packed(n)) <= rounds * replicas)
    )

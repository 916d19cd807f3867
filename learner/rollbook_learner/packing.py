"""Packing an update's examples into micro-batches, and sharing those out among the ranks.

Examples with the same sampling settings are packed into prefix trees of at most a budget of
tokens. Every rank works out the same plan and keeps its own part of it, so no plan is sent.
"""

import math
import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from rollbook_core.models.prefix_tree import pack, tree_size
from rollbook_learner.engines.logprobs import FILLER, PackedBatch
from rollbook_learner.examples import Example
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.settings import LearnerSettings

_MICRO_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}
_LARGEST_CPU_MICRO_BATCH = 2048

Tree = list[Example]  # examples that share a forward pass


@dataclass
class MicroBatch:
    """Examples that share a backward pass. Only a pair that is too long needs several trees."""

    examples: list[Example]
    packed: list[PackedBatch]
    old_logprobs: Tensor | None = None  # from before the step's first update
    frozen_logprobs: dict[str, Tensor] = field(default_factory=dict)

    def by_token(self, scores: Tensor) -> Tensor:
        """Give an engine's scores a line for each trained token, which comes first in it."""
        return scores.view(-1, self.packed[0].width)

    @property
    def num_tokens(self) -> int:
        return sum(len(each.tree) for each in self.packed)


def token_budget(
    settings: LearnerSettings, device: str, longest_row: int, largest_group: int = sys.maxsize
) -> int:
    """Return how many tokens a forward pass may have."""
    usual = _MICRO_BATCH_TOKENS[device] * settings.cp_size
    # Room for several long rows, or they could share no prefix. Beyond a group, they share little.
    several = min(4 * longest_row, largest_group, _LARGEST_CPU_MICRO_BATCH)
    return settings.micro_batch_tokens or max(usual, several, longest_row + min(longest_row, usual))


def largest_tree(examples: Sequence[Example]) -> int:
    """Return the most tokens that one group has, counting those that its rows share once."""
    return max(tree_size([each.prefix_keys for each in group]) for group in _by_group(examples))


def micro_batches_of_rank(
    examples: Sequence[Example], budget: int, ranks: Ranks, whole_groups: bool
) -> list[MicroBatch]:
    """Return this rank's micro-batches. Every rank gets as many, each with as many trees."""
    replica = ranks.replica
    batches = [
        MicroBatch([each for tree in trees for each in tree], list(map(PackedBatch.of, trees)))
        for trees in _pack_evenly(examples, budget, ranks, whole_groups)
    ]
    if replica.size == 1:
        return batches
    # A round lasts as long as its largest micro-batch, so those of a size go together.
    batches.sort(key=lambda batch: -batch.num_tokens)
    batches += [MicroBatch([], []) for _ in range(-len(batches) % replica.size)]
    own = []
    for number, start in enumerate(range(0, len(batches), replica.size)):
        together = batches[start : start + replica.size]
        if number % 2:  # so that no rank always gets the largest
            together.reverse()
        batch = together[replica.index]
        batch.packed += [FILLER] * (max(len(each.packed) for each in together) - len(batch.packed))
        own.append(batch)
    return own


def _pack_evenly(
    examples: Sequence[Example], budget: int, ranks: Ranks, whole_groups: bool
) -> list[list[Tree]]:
    """Pack with the smallest budget that takes no more rounds, and fills any pipeline."""
    batches, replicas = _pack(examples, budget, whole_groups), ranks.replica.size
    if replicas == ranks.pp.size == 1:
        return batches
    rounds = max(math.ceil(len(batches) / replicas), 2 * ranks.pp.size - 1)

    def fits(size: int) -> bool:
        return len(_pack(examples, size, whole_groups)) <= rounds * replicas

    return _pack(examples, bisect_left(range(budget), True, key=fits), whole_groups)


def _pack(examples: Sequence[Example], budget: int, whole_groups: bool) -> list[list[Tree]]:
    """Return each micro-batch's trees of at most `budget` tokens, a group in one if it fits."""
    batches: list[list[Tree]] = []
    for sampling in dict.fromkeys(example.sampling for example in examples):
        groups = _by_group([each for each in examples if each.sampling == sampling])
        for members in pack([[each.prefix_keys for each in group] for group in groups], budget):
            tree = [groups[group][member] for group, member in members]
            if whole_groups and batches and batches[-1][-1][-1].group.id == tree[0].group.id:
                batches[-1].append(tree)
            else:
                batches.append([tree])
    return batches


def _by_group(examples: Sequence[Example]) -> list[list[Example]]:
    groups: dict[int, list[Example]] = {}
    for example in examples:
        groups.setdefault(example.group.id, []).append(example)
    return list(groups.values())

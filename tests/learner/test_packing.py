"""Sharing micro-batches out among the ranks."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollbook_learner.examples import examples_of
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.packing import largest_tree, micro_batches_of_rank, token_budget
from rollbook_learner.parallel.collectives import ParallelGroup
from rollbook_learner.settings import LearnerSettings
from tests.support.records import group, trajectory


def packed_for_ranks(lengths, budget, replicas, whole_groups=False):
    settings, examples = ObjectiveSettings(loss="CrossEntropy"), []
    for number, sizes in enumerate(lengths):
        rows = [trajectory([number + 5] * 4, [place + 5] * n) for place, n in enumerate(sizes)]
        examples += examples_of(group([0.0] * len(rows), rows, number=number), settings, {0: 0})
    every_rank = [
        SimpleNamespace(replica=ParallelGroup(n, replicas), pp=ParallelGroup())
        for n in range(replicas)
    ]
    return examples, [
        micro_batches_of_rank(examples, budget, ranks, whole_groups) for ranks in every_rank
    ]


@given(
    st.lists(st.lists(st.integers(1, 60), min_size=1, max_size=5), min_size=1, max_size=8),
    st.integers(0, 200),
    st.integers(1, 5),
    st.booleans(),
)
def test_each_row_is_packed_once_and_ranks_keep_in_step(lengths, budget, replicas, whole_groups):
    examples, by_rank = packed_for_ranks(lengths, budget, replicas, whole_groups)
    packed = [example for batches in by_rank for batch in batches for example in batch.examples]
    assert sorted(map(id, packed)) == sorted(map(id, examples))
    assert len({tuple(len(batch.packed) for batch in batches) for batches in by_rank}) == 1


def test_ranks_get_about_as_many_tokens_however_long_the_rows():
    lengths = np.random.default_rng(0).lognormal(4, 1, (16, 8)).astype(int).clip(1, 500).tolist()
    for budget in (1000, 100_000):
        tokens = [
            sum(batch.num_tokens for batch in batches)
            for batches in packed_for_ranks(lengths, budget, 4)[1]
        ]
        assert max(tokens) < 1.15 * np.mean(tokens)


def test_long_rows_get_room_for_one_group_and_not_for_two():
    settings, examples = ObjectiveSettings(loss="CrossEntropy"), []
    for number in range(2):
        rows = [trajectory([number + 5] * 900, [place + 9] * 100) for place in range(8)]
        examples += examples_of(group([0.0] * 8, rows, number=number), settings, {0: 0})
    assert largest_tree(examples) == 900 + 8 * 99
    budget = token_budget(LearnerSettings(), "cpu", 1000, largest_tree(examples))
    ranks = SimpleNamespace(replica=ParallelGroup(), pp=ParallelGroup())
    batches = micro_batches_of_rank(examples, budget, ranks, False)
    assert [batch.num_tokens for batch in batches] == [900 + 8 * 99] * 2

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollbook_core.models.kernels.attention import TreeAttention
from rollbook_core.models.prefix_tree import PrefixTree, pack

# A tiny alphabet makes shared prefixes common; 256 would sort before 1 as little-endian bytes.
SEQUENCE = st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=7).map(
    lambda ids: np.array(ids, np.int32)
)


def prefixes(sequences):
    return {tuple(ids[:size]) for ids in sequences for size in range(1, len(ids) + 1)}


@given(st.lists(SEQUENCE, min_size=1, max_size=8))
def test_a_tree_holds_each_prefix_once_and_a_node_sees_exactly_its_ancestors(sequences):
    tree = PrefixTree.of(sequences)
    assert len(tree) == len(prefixes(sequences))
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence.tolist()
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        for depth, node in enumerate(path):
            assert [j for j in range(node + 1) if node < tree.ends[j]] == path[: depth + 1].tolist()


@given(st.lists(st.lists(SEQUENCE, max_size=4), max_size=5), st.integers(0, 30))
def test_packing_keeps_every_sequence_within_the_budget_and_families_whole(families, budget):
    packs = pack(families, budget)
    everyone = [(f, m) for f, family in enumerate(families) for m in range(len(family))]
    assert sorted(member for members in packs for member in members) == everyone
    for members in packs:
        distinct = {tuple(families[f][m]) for f, m in members}
        assert len(prefixes(distinct)) <= budget or len(distinct) == 1
    for number, family in enumerate(families):
        if family and len(prefixes(family)) <= budget:
            assert sum(any(f == number for f, _ in members) for members in packs) == 1


def test_attention_in_blocks_equals_causal_attention_on_each_sequence():
    random = np.random.default_rng(0)
    stem = random.integers(0, 99, 30)
    sequences = [
        np.concatenate([stem[: random.integers(30)], random.integers(0, 3, random.integers(1, 60))])
        for _ in range(30)
    ]
    tree = PrefixTree.of(sequences)
    query, key, value = (torch.randn(1, heads, len(tree), 8) for heads in (4, 2, 2))
    attend = TreeAttention(tree, torch.device("cpu"))

    output = attend(query, key, value, 0.3)

    assert len(attend._visible) > 3
    for path in tree.paths:
        alone = torch.nn.functional.scaled_dot_product_attention(
            *(each[:, :, path] for each in (query, key, value)),
            is_causal=True,
            scale=0.3,
            enable_gqa=True,
        )
        torch.testing.assert_close(output[:, path], alone.transpose(1, 2))

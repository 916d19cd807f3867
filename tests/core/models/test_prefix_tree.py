import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention as sdpa

from rollbook_core.models.kernels import attention
from rollbook_core.models.kernels.attention import (
    FlexTreeAttention,
    LayerOptions,
    TreeAttention,
    visibility,
)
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
def test_packing_keeps_every_sequence_within_the_budget_and_groups_whole(groups, budget):
    packs = pack(groups, budget)
    everyone = [(f, m) for f, group in enumerate(groups) for m in range(len(group))]
    assert sorted(member for members in packs for member in members) == everyone
    for members in packs:
        distinct = {tuple(groups[f][m]) for f, m in members}
        assert len(prefixes(distinct)) <= budget or len(distinct) == 1
    for number, group in enumerate(groups):
        if group and len(prefixes(group)) <= budget:
            assert sum(any(f == number for f, _ in members) for members in packs) == 1


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("deep", [False, True])
def test_attention_in_blocks_equals_causal_attention_on_each_sequence(deep, window, monkeypatch):
    if deep:
        monkeypatch.setattr(attention, "DEEP", 16)
        monkeypatch.setattr(attention, "DEEP_BLOCK", 16)
    random = np.random.default_rng(0)
    stem = random.integers(0, 99, 30)
    sequences = [
        np.concatenate([stem[: random.integers(30)], random.integers(0, 3, random.integers(1, 60))])
        for _ in range(30)
    ]
    tree = PrefixTree.of(sequences)
    shapes = (4, 8), (2, 8), (2, 6)  # narrower values, as DeepSeek has
    inputs = [torch.randn(1, heads, len(tree), width).requires_grad_() for heads, width in shapes]
    attend = TreeAttention(tree, torch.device("cpu"))

    output = attend(*inputs, LayerOptions(0.3, window))

    assert len(tree) > 3 * 64
    alone = []
    for path in tree.paths:
        mask = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or 99))
        own = (each[:, :, path] for each in inputs)
        alone.append(sdpa(*own, mask, scale=0.3, enable_gqa=True).transpose(1, 2))
    both = output[:, np.concatenate(tree.paths)], torch.cat(alone, 1)
    torch.testing.assert_close(*both)
    slopes = torch.randn_like(both[0])
    gradients = (torch.autograd.grad(each, inputs, slopes) for each in both)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 20])
def test_a_pictures_tokens_see_each_other_in_the_layers_that_say_so(window):
    stem = np.concatenate([np.arange(50), np.full(30, -5), [7], np.full(60, -5), [8]])
    sequences = [np.append(stem, tail) for tail in ([1, 2], [3, -6, -6, -6, 4], [3, -7, -7])]
    tree, layer = PrefixTree.of(sequences, ["some pictures"]), LayerOptions(0.3, window)
    inputs = torch.randn(3, 1, 2, len(tree), 8)

    output = TreeAttention(tree, torch.device("cpu"), None, [layer.kind])(*inputs, layer)

    for tokens, path in zip(sequences, tree.paths, strict=True):
        runs = torch.tensor(np.cumsum(np.diff(tokens, prepend=0) != 0))
        mask = (runs <= runs[:, None]).triu(1 - (window or 999))
        alone = sdpa(*inputs[:, :, :, path], mask, scale=0.3).transpose(1, 2)
        torch.testing.assert_close(output[:, path], alone)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_sees_what_the_tree_allows_and_skips_the_rest():
    random = np.random.default_rng(0)
    prompts = [random.integers(0, 999, size) for size in (300, 128)]
    tree = PrefixTree.of(
        [np.append(p, random.integers(0, 999, n)) for p in prompts for n in (1, 290, 140)]
    )
    flex, nodes = FlexTreeAttention(tree, torch.device("cpu")), torch.arange(len(tree))
    query, key, value = (torch.randn(1, heads, len(tree), 16) for heads in (4, 2, 2))
    expected = TreeAttention(tree, torch.device("cpu"))(query, key, value, LayerOptions(0.3))
    torch.testing.assert_close(flex(query, key, value, LayerOptions(0.3)), expected)

    # Only the compiled kernel reads the blocks, so they are checked apart.
    spare = -len(tree) % 128
    visible = torch.nn.functional.pad(
        visibility(nodes, nodes, torch.tensor(tree.ends)), (0, spare) * 2
    )
    blocks = visible.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).transpose(1, 2).flatten(2)
    assert flex.mask.to_dense()[0, 0].bool().equal(blocks.any(2))
    counts, places = flex.mask.full_kv_num_blocks[0, 0], flex.mask.full_kv_indices[0, 0]
    for row, whole in enumerate(blocks.all(2)):
        assert places[row, : counts[row]].tolist() == whole.nonzero()[:, 0].tolist()

"""The compiled kernels against plain formulas in float64, on sizes that fill no vector."""

import os
import shutil
import sys

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rollbook_core.models.kernels import compiled
from rollbook_core.models.kernels.compiled import layers
from rollbook_core.models.kernels.compiled.attention import CompiledTreeAttention, decode_attention
from rollbook_core.models.prefix_tree import PrefixTree

pytestmark = pytest.mark.skipif(
    not (os.environ.get("CI") or (sys.platform == "linux" and shutil.which("c++"))),
    reason="the kernels need Linux and a compiler",
)
TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 8e-3}
SEEDS = range(12)


@pytest.fixture(params=list(TOLERANCE), ids=str)
def dtype(request):
    assert compiled.takes(torch.zeros(1, dtype=request.param))
    return request.param


@pytest.fixture(params=[1, 3], autouse=True)
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def sizes(seed, *limits):
    torch.manual_seed(seed)
    return [int(torch.randint(1, limit + 1, ())) for limit in limits]


def assert_close(ours, exact, dtype):
    assert ours.shape == exact.shape
    assert (ours - exact).norm() <= TOLERANCE[dtype] * exact.norm().clamp(min=1)


def assert_same_function(ours, plain, inputs, dtype):
    inputs = [each.to(dtype).requires_grad_() for each in inputs]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    found, exact = ours(*inputs), plain(*wide)
    assert found.dtype == dtype
    assert_close(found, exact, dtype)
    slopes = torch.randn_like(found)
    gradients = torch.autograd.grad(found, inputs, slopes)
    for pair in zip(gradients, torch.autograd.grad(exact, wide, slopes.double()), strict=True):
        assert_close(*pair, dtype)
    with torch.no_grad():
        assert torch.equal(ours(*inputs), found)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_norm_the_gate_and_the_rotation(seed, dtype):
    rows, heads, half = sizes(seed, 900, 4, 70)
    weight, (cos, sin) = (
        torch.randn(2 * half).to(dtype),
        torch.randn(2, 1, rows, 2 * half).to(dtype),
    )
    states = torch.randn(1, heads, rows, 2 * half)
    assert_same_function(
        lambda x: layers.rms_norm(x, weight, 1e-3),
        lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * weight,
        [states.transpose(1, 2)],
        dtype,
    )
    assert_same_function(
        layers.swiglu, lambda g, u: g * g.sigmoid() * u, [4 ** (seed % 5) * states, -states], dtype
    )
    assert_same_function(
        lambda x: layers.rotate(x, cos, sin),
        lambda x: apply_rotary_pos_emb(x, x, cos, sin)[0],
        [states],
        dtype,
    )


def test_the_rotation_rounds_exactly_as_transformers_does():
    torch.manual_seed(0)
    states, (cos, sin) = torch.randn(1, 3, 50, 40).bfloat16(), torch.randn(2, 1, 50, 40).bfloat16()
    theirs = apply_rotary_pos_emb(states, states, cos, sin)[0]
    assert torch.equal(layers.rotate(states, cos, sin), theirs)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_adapter(seed, dtype):
    rows, inputs, outputs, rank = sizes(seed, 70, 300, 300, 40)
    x, output = torch.randn(1, rows, inputs).to(dtype), torch.randn(1, rows, outputs).to(dtype)
    down, up = torch.randn(rank, inputs), torch.randn(outputs, rank)
    exact = output + 0.5 * x.double() @ down.double().T @ up.double().T
    assert_close(layers.add_adapter(output, x, down, up, 0.5), exact, dtype)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_softmax_with_tokens_that_are_ruled_out(seed):
    rows, width = sizes(seed, 5, 150_000 if seed % 2 else 20)
    logits = 3 * seed * torch.randn(rows, width) + 100
    logits[:, 1::3] = -torch.inf
    exact = logits.double().log_softmax(-1)
    best, log_totals, entropy = layers.softmax_sums(logits)
    assert_close(log_totals, -exact.amax(-1), torch.float32)
    assert_close(entropy, torch.special.entr(exact.exp()).sum(-1), torch.float32)
    assert_close(layers.scaled_exp(logits, best, (-log_totals).exp()), exact.exp(), torch.float32)


def test_a_number_that_is_not_finite_is_never_made_to_look_finite(dtype):
    for bad in (torch.nan, torch.inf):
        row = torch.tensor([[1, bad, 2]], dtype=dtype)
        assert not layers.swiglu(row, torch.ones_like(row)).isfinite().all()
        assert not layers.rms_norm(row, torch.ones_like(row[0]), 1e-6).isfinite().all()
        assert not layers.softmax_sums(row.float())[1].isfinite().any()


def attend(query, keys, values, scale):
    """One token's [heads, width] queries, on [key heads, tokens, width] keys and values."""
    grouped = query.unflatten(0, (len(keys), -1))
    return ((scale * grouped @ keys.mT).softmax(-1) @ values).flatten(0, 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_tree_attention_for_all_nodes_or_for_some(seed, dtype):
    key_heads, repeats, width, count = sizes(seed, 3, 3, 90, 9)
    draw = np.random.default_rng(seed)
    longest = 25 if seed % 3 else 100  # the kernel takes 64 keys, or 64 of a row's numbers, at once
    rows = [draw.choice(2, draw.integers(1, longest), p=[0.85, 0.15]) for _ in range(count)]
    tree = PrefixTree.of(rows)
    nodes = np.flatnonzero((draw.random(len(tree)) < 0.5) | (seed % 2 == 0) | (tree.positions == 0))
    above = {node: path[: place + 1] for path in tree.paths for place, node in enumerate(path)}

    def plain(query, key, value):
        pairs = zip(query[0].unbind(1), (above[node] for node in nodes), strict=True)
        return torch.stack([attend(q, key[0][:, at], value[0][:, at], 0.3) for q, at in pairs])[
            None
        ]

    query = torch.randn(1, key_heads * repeats, len(nodes), width)
    inputs = [query, *torch.randn(2, 1, key_heads, len(tree), width)]
    ours = CompiledTreeAttention(tree, nodes)
    assert_same_function(lambda *each: ours(*each, 0.3), plain, inputs, dtype)


@pytest.mark.parametrize("seed", SEEDS)
def test_decoding_reads_only_a_rows_own_prompt_and_reply(seed, dtype):
    key_heads, repeats, width, rows, slots = sizes(seed, 3, 3, 40, 9, 3)
    prompts = torch.randn(2, slots, key_heads, 50, width).to(dtype)
    replies = torch.randn(2, rows + 1, key_heads, 30, width).to(dtype)
    query = torch.randn(1, key_heads * repeats, rows, width).to(dtype)
    latest = torch.randn(2, 1, key_heads, rows, width).to(dtype)
    slot, lengths = torch.randint(slots, (rows,)), torch.randint(1, 41, (slots,))
    columns = torch.stack([slot, lengths[slot], torch.randint(20, (rows,))])
    expected, exact = replies.clone(), []
    for row, (own, before, after) in enumerate(columns.T):
        expected[:, row, :, after] = latest[:, 0, :, row]
        seen = torch.cat([prompts[:, own, :, :before], expected[:, row, :, : after + 1]], 2)
        exact.append(attend(query[0, :, row].double(), *seen.double(), 0.3))

    pools = [*prompts[:, :, :, :40], *replies[:, :rows, :, :20]]
    found = decode_attention([query, *latest], pools, columns, 0.3)
    assert_close(found, torch.stack(exact)[None], dtype)
    assert torch.equal(replies, expected)

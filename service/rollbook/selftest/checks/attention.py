"""Each attention path, forward and backward, against a softmax over every pair of tokens."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rollbook.selftest.bench import Bench
from rollbook.selftest.catalogue import Measured, expect, within
from rollbook.selftest.models import make_prompt
from rollbook.selftest.reference import relative_error, worst
from rollbook_core.models.kernels import attention
from rollbook_core.models.kernels.windows import WindowAttention
from rollbook_core.models.prefix_tree import PrefixTree

_LIMITS = {"float32": 1e-4, "bfloat16": 0.02}
_HEADS = 4


def causal(bench: Bench, dtype: str) -> Measured:
    tree = PrefixTree.of([make_prompt(333)])
    return _compare(bench, dtype, attention.TreeAttention(tree, bench.device), _visible(tree))


def blocks(bench: Bench, dtype: str, window: int | None = None) -> Measured:
    tree = _forked(701 if bench.has_gpu else 201)
    attend = attention.TreeAttention(tree, bench.device)
    return _compare(bench, dtype, attend, _visible(tree, window), window=window)


def deep(bench: Bench, dtype: str) -> Measured:
    """From this depth on, the backward pass makes each block's mask again."""
    tree = _forked(attention.DEEP - 100)
    attend = attention.TreeAttention(tree, bench.device, np.arange(len(tree)))  # so not by flex
    return _compare(bench, dtype, attend, _visible(tree))


def pictures(bench: Bench, dtype: str) -> Measured:
    """A vision encoder's patches, in windows of several sizes."""
    lengths = np.array([64, 64, 16, 64, 64, 16, 32, 32, 8])
    window = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths))
    attend = WindowAttention(lengths, bench.device)
    return _compare(bench, dtype, attend, window == window[:, None], key_heads=_HEADS)


def flex(bench: Bench, dtype: str) -> Measured:
    """Trees of two sizes, as the kernel is compiled once for all."""
    found = []
    for opening in (attention.DEEP + 1, attention.DEEP + 300):
        tree = _forked(opening)
        attend = attention.TreeAttention(tree, bench.device)
        expect(attend.uses_flex, "flex attention was not chosen")
        found.append(_compare(bench, dtype, attend, _visible(tree)))
    return max(found, key=lambda each: each.error or 0)


@contextmanager
def only_fused_kernels() -> Iterator[None]:
    """Make it an error for torch to fall back on attention that holds all the scores."""
    expect(not torch.backends.cuda.cudnn_sdp_enabled(), "cuDNN's attention has been turned on")
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with warnings.catch_warnings(), sdpa_kernel(fused):
        warnings.filterwarnings("error", "flex_attention called without torch.compile")
        yield


def _forked(opening: int) -> PrefixTree:
    """A prompt with replies, two of which begin alike, and a second prompt."""
    prompt, alike = make_prompt(opening), make_prompt(90, 1)
    replies = [np.append(alike, make_prompt(length, length)) for length in (70, 3)]
    replies += [make_prompt(length, length) for length in (1, 141)]
    return PrefixTree.of([*(np.append(prompt, each) for each in replies), make_prompt(37, 2)])


def _visible(tree: PrefixTree, window: int | None = None) -> Tensor:
    """Return which node sees which, from the tree's sequences alone."""
    visible = np.zeros((len(tree), len(tree)), bool)
    for path in tree.paths:
        earlier = np.tri(len(path), dtype=bool)
        visible[np.ix_(path, path)] = np.triu(earlier, 1 - window) if window else earlier
    return torch.from_numpy(visible)


def _compare(
    bench: Bench,
    dtype: str,
    attend: attention.Attend,
    visible: Tensor,
    key_heads: int = 2,
    window: int | None = None,
) -> Measured:
    torch.manual_seed(0)
    nodes, width = len(visible), 128 if bench.has_gpu else 16
    # Nodes come first in memory, as a layer makes them.
    *inputs, upstream = (
        torch.randn(1, nodes, heads, width).to(getattr(torch, dtype))
        for heads in (_HEADS, key_heads, key_heads, _HEADS)
    )

    def plain(query: Tensor, key: Tensor, value: Tensor, layer: attention.LayerOptions) -> Tensor:
        key, value = (each.repeat_interleave(_HEADS // key_heads, 1) for each in (key, value))
        scores = (query * layer.scale @ key.mT).masked_fill(~visible, -torch.inf)
        return (scores.softmax(-1) @ value).transpose(1, 2)

    def results(function: attention.Attend, given: list[Tensor]) -> list[Tensor]:
        query, key, value = (each.detach().transpose(1, 2).requires_grad_() for each in given[:3])
        layer = attention.LayerOptions(0.7 * width**-0.5, window)  # not the default scale
        output = function(query, key, value, layer)
        return [output, *torch.autograd.grad(output, (query, key, value), given[3])]

    expected = results(plain, [each.float() for each in (*inputs, upstream)])
    on_device = [each.to(bench.device) for each in (*inputs, upstream)]
    with only_fused_kernels():
        first = results(attend, on_device)
        second, seconds = bench.timed(lambda: results(attend, on_device))
    error = worst(list(map(relative_error, first + second, expected * 2)))
    what = "the output or a gradient"
    return within(error, _LIMITS[dtype], what, f"{nodes / seconds:,.0f} tokens/s")

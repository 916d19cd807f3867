"""Context parallelism, as in Ulysses: ranks split a row by token, and attention by head."""

import math

import numpy as np
from torch import Tensor, nn

from rollbook_core.models.kernels.attention import Attend
from rollbook_core.models.prefix_tree import Indices
from rollbook_learner.parallel.axis import Axis


def own_nodes(length: int, cp: Axis) -> Indices:
    """Return this rank's equal part of a tree. The last node is repeated to fill it up."""
    share = math.ceil(length / cp.size)
    return np.arange(cp.index * share, (cp.index + 1) * share).clip(max=length - 1)


def across_ranks(attend: Attend, length: int, cp: Axis) -> Attend:
    def by_head(own: Tensor) -> Tensor:
        """From [1, heads, own nodes, width] to [1, own heads, nodes, width]."""
        own = own.repeat_interleave(cp.size // math.gcd(own.shape[1], cp.size), 1)
        dealt = cp.exchange(own[0].unflatten(0, (cp.size, -1)))
        return dealt.transpose(0, 1).flatten(1, 2)[None, :, :length]

    def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        whole = attend(by_head(query), by_head(key), by_head(value), scale)[0]
        padded = nn.functional.pad(whole, (0, 0, 0, 0, 0, -length % cp.size))
        dealt = cp.exchange(padded.unflatten(0, (cp.size, -1)))
        return dealt.transpose(0, 1).flatten(1, 2)[None]

    return attention if cp.size > 1 else attend

"""Context parallelism, as in Ulysses: ranks split a row by token, and attention by head.

Each rank runs the layers on a contiguous part of the tree's nodes. Only attention needs the other
nodes, so one all-to-all trades "all heads of my nodes" for "my heads of all nodes". The rank then
runs ordinary tree attention on those heads, and a second all-to-all trades back. Key-value heads
are repeated if there are too few for each rank to have one.
"""

import math

import numpy as np
from torch import Tensor, nn

from rollbook_core.models.kernels.attention import Attend, LayerOptions
from rollbook_core.models.prefix_tree import Indices
from rollbook_learner.parallel.collectives import ParallelGroup


def local_nodes(length: int, cp: ParallelGroup) -> Indices:
    """Return this rank's equal part of a tree. The last node is repeated to fill it up."""
    share = math.ceil(length / cp.size)
    return np.arange(cp.index * share, (cp.index + 1) * share).clip(max=length - 1)


def ulysses_attention(attend: Attend, length: int, cp: ParallelGroup) -> Attend:
    def by_head(own: Tensor) -> Tensor:
        """From [1, heads, own nodes, width] to [1, own heads, nodes, width]."""
        own = own.repeat_interleave(cp.size // math.gcd(own.shape[1], cp.size), 1)
        arrived = cp.all_to_all(own[0].unflatten(0, (cp.size, -1)))
        return arrived.transpose(0, 1).flatten(1, 2)[None, :, :length]

    def attention(query: Tensor, key: Tensor, value: Tensor, layer: LayerOptions) -> Tensor:
        full = attend(by_head(query), by_head(key), by_head(value), layer)[0]
        padded = nn.functional.pad(full, (0, 0, 0, 0, 0, -length % cp.size))
        arrived = cp.all_to_all(padded.unflatten(0, (cp.size, -1)))
        return arrived.transpose(0, 1).flatten(1, 2)[None]

    return attention if cp.size > 1 else attend

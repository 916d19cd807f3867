"""Running the tokens of a prefix tree that no cache holds."""

from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.kernels.attention import TreeAttention
from rollbook_core.models.prefix_tree import Indices, PrefixTree
from rollbook_sampler.engines.transformers.prefix_cache import PrefixCache


def prefill(
    network: CausalLM, tree: PrefixTree, cache: PrefixCache, chunk: int
) -> tuple[Tensor, Tensor]:
    """Return each sequence's last state, and the [layers, 2, heads, nodes, width] entries."""
    entries, is_new = None, np.ones(len(tree), bool)
    for nodes, piece in _cached(tree, cache):
        if is_new[nodes].any():
            if entries is None:
                entries = piece.new_zeros(*piece.shape[:3], len(tree), piece.shape[-1])
            entries[..., network.tensor(nodes), :], is_new[nodes] = piece, False
    last = [path[-1] for path in tree.paths]
    is_new[last] = True  # their states are needed, and the cache has none
    new, layers = np.flatnonzero(is_new), [] if entries is None else list(entries)
    size = max(chunk, *map(len, tree.paths))
    # In depth-first order, a chunk attends only to itself and to what came before it.
    states = [_run(network, tree, new[i : i + size], layers) for i in range(0, len(new), size)]
    wanted = network.tensor(np.searchsorted(new, last))
    return torch.cat(states)[wanted], torch.stack(layers) if entries is None else entries


def _cached(tree: PrefixTree, cache: PrefixCache) -> Iterator[tuple[Indices, Tensor]]:
    for path in tree.paths:
        for piece in cache.find(tree.tokens[path]):
            nodes, path = np.split(path, [piece.shape[-2]])
            yield nodes, piece


def _run(network: CausalLM, tree: PrefixTree, nodes: Indices, layers: list[Tensor]) -> Tensor:
    """Return these nodes' states, and write their keys and values into `layers`."""
    attention, places = TreeAttention(tree, network.device, nodes), network.tensor(nodes)
    numbers = count()

    def attend(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        if (number := next(numbers)) == len(layers):
            layers.append(key.new_zeros(2, key.shape[1], len(tree), key.shape[3]))
        layer = layers[number]
        layer[:, :, places] = torch.cat([key, value])
        return attention(query, layer[:1], layer[1:], scaling)

    return network.attended_states(network.inputs(tree, nodes[None]), attend)

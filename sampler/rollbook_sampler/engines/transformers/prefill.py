"""Running new sequences, up to the state from which their next token is drawn.

They form a prefix tree, in which a token that several share is one node. The nodes that the prefix
cache holds are copied from it, and only the rest go through the model, a chunk at a time.

A model with a recurrent state can skip only what lies before a snapshot of that state. It leaves
one before each sequence's last token, which serves the same prompt again and all that extend it.
It leaves another where a sequence parts from what the cache knew, as after a system prompt.
"""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.kernels.attention import LayerOptions
from rollbook_core.models.kernels.recurrent import SHORTEST_CHAIN, State, TreeRecurrence
from rollbook_core.models.prefix_tree import Indices
from rollbook_core.types import Experts, Ids, MediaItem
from rollbook_sampler.engines.transformers.expert_log import ExpertLog
from rollbook_sampler.engines.transformers.kv_pool import KvLayout
from rollbook_sampler.engines.transformers.prefix_cache import PrefixCache


class Prefilled(NamedTuple):
    paths: list[Indices]  # for each sequence, its nodes
    outputs: Tensor  # for each sequence, what the head takes for its next token
    entries: Tensor  # for each node
    experts: Experts | None  # for each node
    states: dict[int, State]  # by node, the recurrent state after each sequence, among others


class Prefill:
    def __init__(
        self, lm: CausalLM, sequences: list[Ids], pictures: Sequence[MediaItem], cache: PrefixCache
    ) -> None:
        self._lm, self._cache, self._layout = lm, cache, KvLayout.of(lm)
        self._tree = lm.rope.tree_of(sequences, pictures)
        self._keys = [lm.rope.keys(each) for each in sequences]
        size = len(self._tree), self._layout.features
        self._entries = torch.zeros(size, dtype=lm.model.dtype, device=lm.device)
        self._experts: Experts | None = None
        self._states: dict[int, State] = {}
        self._snapshots: dict[int, Ids] = {}  # to be taken: by node, the keys up to it

    def run(self, chunk: int, log: ExpertLog | None) -> Prefilled:
        """Run what the cache lacks, and add it to the cache."""
        tree, new = self._tree, self._take_from_cache()
        chunks, last = self._in_chunks(new, chunk), [int(path[-1]) for path in tree.paths]
        parents = tree.parents()
        # A chunk starts from the recurrent states of the parents that it lacks.
        borders = np.concatenate([np.setdiff1d(parents[nodes], nodes) for nodes in chunks])
        keep = {*last, *self._snapshots, *borders.tolist()}
        outputs = []
        for nodes in chunks:
            forward = partial(self._run_nodes, nodes, keep)
            own, experts = log.run(forward) if log else (forward(), None)
            outputs.append(own)
            self._note_experts(nodes, experts)
        self._add_to_cache()
        wanted = torch.cat(outputs)[self._lm.tensor(np.searchsorted(new, last))]
        return Prefilled(tree.paths, wanted, self._entries, self._experts, self._states)

    def _take_from_cache(self) -> Indices:
        """Return the nodes that must be run. A last one always is, as the cache has no outputs."""
        is_copied, is_new = np.zeros((2, len(self._tree)), bool)
        for path, keys in zip(self._tree.paths, self._keys, strict=True):
            known, head = 0, keys[:-1]
            for piece, experts in zip_longest(
                self._cache.find(head), self._cache.find_experts(head)
            ):
                nodes, known = path[known : known + len(piece)], known + len(piece)
                if not is_copied[nodes].all():
                    self._entries[self._lm.tensor(nodes)], is_copied[nodes] = piece, True
                    self._note_experts(nodes, experts)
            if self._lm.is_recurrent and self._cache.max_bytes:
                known = self._resume(path, head, known)
            is_new[path[known:]] = True
        return np.flatnonzero(is_new)

    def _resume(self, path: Indices, head: Ids, known: int) -> int:
        """Return how many tokens a snapshot spares, and plan the snapshots to take after those."""
        spared, state = self._cache.find_state(head)
        if spared:
            self._states[int(path[spared - 1])] = state
        for length, least_gain in ((known, SHORTEST_CHAIN), (len(head), 1)):
            if length >= spared + least_gain:
                self._snapshots[int(path[length - 1])] = head[:length]
        return spared

    def _in_chunks(self, nodes: Indices, chunk: int) -> list[Indices]:
        """In depth-first order, a chunk needs only itself and what came before it.

        A picture is never cut, as its tokens may see each other both ways.
        """
        size = max(chunk, self._tree.depth)
        cuts = np.searchsorted(nodes, self._tree.picture_ends()[nodes[size - 1 :: size]])
        return [each for each in np.split(nodes, cuts) if len(each)]

    def _run_nodes(self, nodes: Indices, keep: set[int]) -> Tensor:
        """Return these nodes' outputs, and write their keys, values and kept states."""
        lm, tree = self._lm, self._tree
        attention, places = lm.tree_attention(tree, nodes), lm.tensor(nodes)
        groups, layers = self._layout.by_group(self._entries), iter(self._layout.layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: LayerOptions) -> Tensor:
            keys, values = (groups[group][index][None] for group, index in next(layers))
            keys[:, :, places], values[:, :, places] = key.to(keys), value.to(values)
            return attention(query.to(keys), keys, values, layer)

        recur = (
            TreeRecurrence(tree, lm.device, nodes, self._states, keep) if lm.is_recurrent else None
        )
        return lm.attended_states(lm.inputs(tree, nodes[None]), attend, recur)

    def _note_experts(self, nodes: Indices, experts: Experts | None) -> None:
        """A node that was cached and then run again has the experts of that run."""
        if experts is not None:
            if self._experts is None:
                self._experts = np.empty_like(experts, shape=(len(self._tree), *experts.shape[1:]))
            self._experts[nodes] = experts

    def _add_to_cache(self) -> None:
        if not self._cache.max_bytes:
            return
        for path, keys in zip(self._tree.paths, self._keys, strict=True):
            experts = None if self._experts is None else self._experts[path]
            self._cache.add(keys, partial(self._entries_from, path), experts)
        for node, keys in self._snapshots.items():
            self._cache.add_state(keys, self._states[node])

    def _entries_from(self, path: Indices, start: int) -> Tensor:
        return self._entries[self._lm.tensor(path[start:])]

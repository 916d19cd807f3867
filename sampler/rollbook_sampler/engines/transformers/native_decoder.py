"""Decoding one request with the model's own cache: slower, and right for any architecture."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.prefix_tree import PrefixTree
from rollbook_core.types import Ids, MediaItem
from rollbook_sampler.engines.transformers.expert_log import ExpertLog


class NativeDecoder:
    def __init__(self, lm: CausalLM, experts: ExpertLog | None = None) -> None:
        self._lm, self.experts = lm, experts
        self.clear()

    def add(self, groups: list[tuple[Ids, list[Ids]]], pictures: Sequence[MediaItem]) -> Tensor:
        [(prompt, replies)] = groups
        # The running rows of one request are always equally long, so nothing is padded.
        rows = np.stack([np.concatenate([prompt, reply]) for reply in replies])
        self._tokens = self._lm.tensor(rows)
        self._shift = self._lm.shift_after(prompt, pictures)
        forward = partial(self._run, self._tokens)
        if pictures:
            tree = PrefixTree.of(list(rows), pictures)
            forward = partial(self._run, **self._lm.inputs(tree, np.stack(tree.paths)))
        if self.experts is None:
            return forward()
        states, chosen = self.experts.run(forward)
        self.experts.rows = [[own] for own in np.split(chosen, len(rows))]
        return states

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        order, latest = self._lm.tensor(parents), self._lm.tensor(tokens)[:, None]
        self._tokens = torch.cat([self._tokens[order], latest], dim=1)
        for cache in self._cache.values():
            cache.reorder_cache(order)
        forward = partial(self._run, latest if self._cache else self._tokens)
        if self._shift:
            position = self._tokens.shape[1] - 1 + self._shift
            forward = partial(self._run, latest, position_ids=torch.full_like(latest, position))
        if self.experts is None:
            return forward()
        states, chosen = self.experts.run(forward)
        self.experts.advance(parents, chosen.reshape(len(parents), -1, *chosen.shape[1:])[:, -1])
        return states

    def remember(self, row: int, tokens: Ids) -> None:
        """Keep nothing: a recurrent or sliding cache cannot be cut back to a prefix."""

    def clear(self) -> None:
        self._tokens, self._shift = torch.zeros(0), 0
        self._cache: dict[str, Cache] = {}
        if self.experts:
            self.experts.rows = []

    def _run(self, tokens: Tensor | None, **inputs: Tensor) -> Tensor:
        states, output = self._lm.body(tokens, use_cache=True, **self._cache, **inputs)
        # The argument that takes a cache is named like the output that returns it.
        self._cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return states[:, -1]

"""Running a decoder a layer at a time, so that tokens can join and leave on the way.

A batch is one flat row with no padding. The prompts run first, as a prefix tree. Whatever follows
them, be it glimpse tokens or replies, is a second tree that borrows the prompts' keys and values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.kernels.attention import TreeAttention
from rollbook_core.models.prefix_tree import Indices, PrefixTree
from rollbook_core.types import Ids
from rollbook_glimpse.selection import Prompt


class Walk:
    """Some of a tree's nodes, on their way up through the layers."""

    def __init__(
        self, decoder: Any, tree: PrefixTree, nodes: Indices, states: Tensor, positions: Tensor
    ) -> None:
        """`states` are [nodes, width], and `positions` as the rotary embedding takes them."""
        self.states, self._layers = states, decoder.layers
        self._rotary = decoder.rotary_emb(states[None], positions)
        self._attention = TreeAttention(tree, states.device, nodes)
        self.entries: dict[int, Tensor] = {}  # by layer: the whole tree's [2, heads, nodes, width]
        self.queries: dict[int, Tensor] = {}  # by layer that was watched, already scaled

    def through(
        self, layer: int, join: Callable[[Tensor], Tensor] | None = None, *, watch: bool = False
    ) -> None:
        """`join` adds the keys and values of the tree's other nodes to those of these."""

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            own = torch.cat([key.to(value.dtype), value])  # rotary may have widened it
            entries = join(own) if join else own
            # Under gradient checkpointing this runs again, in the backward pass.
            self.entries.setdefault(layer, entries)
            if watch:
                self.queries.setdefault(layer, query[0] * scale)
            return self._attention(query.to(value.dtype), entries[:1], entries[1:], scale)

        if len(self.states):
            options = {"position_embeddings": self._rotary, "rollbook_attention": attend}
            self.states = self._layers[layer](self.states[None], **options)[0]
        elif join:
            self.entries[layer] = join(self.states.new_zeros(0))


class Opening:
    """Whole prompts, run as far as anyone has asked."""

    def __init__(self, network: CausalLM, prompts: Sequence[Prompt]) -> None:
        assert network.embedder is not None
        self.prompts, self.decoder = prompts, network.embedder.family.decoder(network.model)
        pictures = list({picture for prompt in prompts for picture in prompt.pictures})
        self.tree = PrefixTree.of([prompt.tokens for prompt in prompts], pictures)
        nodes = np.arange(len(self.tree))
        inputs = network.embedder.inputs(network.model, self.tree, nodes[None])
        positions = inputs["position_ids"]
        # Qwen's first line holds plain places, which are for masks alone.
        self.positions: Tensor = positions[1:] if positions.ndim == 3 else positions
        states = inputs["inputs_embeds"][0]
        self.walk = Walk(self.decoder, self.tree, nodes, states, self.positions)

    def entries(self, layer: int) -> Tensor:
        while (done := len(self.walk.entries)) <= layer:
            self.walk.through(done)
        return self.walk.entries[layer]


@dataclass(frozen=True, eq=False)
class Sequel:
    """A tree of sequences, each of which is some of a prompt's tokens and then new ones."""

    tree: PrefixTree  # a prompt's tokens are negative in it, and new ones are not
    owners: Indices  # each node's prompt
    places: Indices  # in its prompt; for a new token, its distance from the prompt's last

    @classmethod
    def of(cls, survivors: Sequence[Indices], tails: Sequence[tuple[int, Ids]]) -> Self:
        """`tails` are (number of a prompt, new tokens). Only tails of one prompt share nodes."""
        tree = PrefixTree.of(
            [np.concatenate([np.full(len(survivors[n]), -1 - n), ids]) for n, ids in tails]
        )
        owners, places = np.zeros((2, len(tree)), np.int64)
        for path, (number, ids) in zip(tree.paths, tails, strict=True):
            owners[path] = number
            places[path] = np.concatenate([survivors[number], np.arange(len(ids)) + 1])
        return cls(tree, owners, places)


class Continuation:
    """A sequel's new tokens, which see nothing of an opening but the sequel's part."""

    def __init__(self, opening: Opening, sequel: Sequel, embed: Callable[[Ids], Tensor]) -> None:
        self._opening, self._tree, is_new = opening, sequel.tree, sequel.tree.tokens >= 0
        self.new, device = np.flatnonzero(is_new), opening.positions.device
        paths = opening.tree.paths
        lengths = np.array([len(path) for path in paths])
        within = np.where(is_new, lengths[sequel.owners] - 1, sequel.places)
        sources = np.concatenate(paths)[(lengths.cumsum() - lengths)[sequel.owners] + within]
        self._sources = torch.tensor(sources[~is_new], device=device)
        self._order = torch.tensor(np.argsort(is_new, kind="stable").argsort(), device=device)
        # Survivors keep their positions, and new tokens go on from the prompt's last.
        steps = torch.tensor(sequel.places * is_new, device=device)
        self._positions = opening.positions[..., sources] + steps
        states, positions = embed(self._tree.tokens[self.new]), self._positions[..., self.new]
        self.walk = Walk(opening.decoder, self._tree, self.new, states, positions)

    def through(self, layer: int, *, watch: bool = False) -> None:
        borrowed = self._opening.entries(layer)[:, :, self._sources]
        self.walk.through(layer, lambda own: self._joined(borrowed, own, 2), watch=watch)

    def with_survivors(self) -> Walk:
        """Go on as one tree, without the rest of the opening. Both must be at the same layer."""
        states = self._joined(self._opening.walk.states[self._sources], self.walk.states, 0)
        nodes = np.arange(len(self._tree))
        walk = Walk(self._opening.decoder, self._tree, nodes, states, self._positions)
        walk.entries = self.walk.entries
        return walk

    def _joined(self, old: Tensor, new: Tensor, axis: int) -> Tensor:
        both = torch.cat([old, new.to(old.dtype)], axis) if new.numel() else old
        return both.index_select(axis, self._order)

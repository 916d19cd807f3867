"""Running a decoder a layer at a time, so that tokens can join and leave on the way.

Pruning drops image tokens between two layers, which a model's own forward pass cannot do. Here a
batch is one flat row with no padding, in two prefix trees. The first has the whole prompts. The
second has whatever follows them, be it glimpse tokens or replies, after those of each prompt's
tokens that it may see. Only its new tokens are computed, and they borrow the keys and values of the
others from the first tree. After the pruning layer the first tree is dropped, and the second goes
on alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.kernels.attention import LayerOptions, TreeAttention
from rollbook_core.models.prefix_tree import Indices, PrefixTree
from rollbook_core.types import Ids
from rollbook_glimpse.masks import Prompt


class LayerwiseForward:
    """Some of a tree's nodes, on their way up through the layers."""

    def __init__(
        self,
        decoder: PreTrainedModel,
        tree: PrefixTree,
        nodes: Indices,
        states: Tensor,
        positions: Tensor,
    ) -> None:
        """`states` are [nodes, width], and `positions` as the rotary embedding takes them."""
        self.states, self._layers = states, decoder.layers
        self._rotary = decoder.rotary_emb(states[None], positions)
        self._attention = TreeAttention(tree, states.device, nodes)
        # Keys and values by layer, as the whole tree's [2, heads, nodes, width].
        self.entries: dict[int, Tensor] = {}
        self.queries: dict[int, Tensor] = {}  # by layer where they were kept, already scaled

    def run_layer(
        self,
        layer: int,
        join: Callable[[Tensor], Tensor] | None = None,
        *,
        keep_queries: bool = False,
    ) -> None:
        """`join` adds the keys and values of the tree's other nodes to those of these."""

        def attend(query: Tensor, key: Tensor, value: Tensor, how: LayerOptions) -> Tensor:
            own = torch.cat([key.to(value.dtype), value])  # rotary may have widened it
            entries = join(own) if join else own
            # Under gradient checkpointing this runs again, in the backward pass.
            self.entries.setdefault(layer, entries)
            if keep_queries:
                self.queries.setdefault(layer, query[0] * how.scale)
            return self._attention(query.to(value.dtype), entries[:1], entries[1:], how)

        if len(self.states):
            options = {"position_embeddings": self._rotary, "rollbook_attention": attend}
            self.states = self._layers[layer](self.states[None], **options)[0]
        elif join:
            self.entries[layer] = join(self.states.new_zeros(0))


class PromptForward:
    """Whole prompts, run as far as anyone has asked."""

    def __init__(self, lm: CausalLM, prompts: Sequence[Prompt]) -> None:
        assert lm.embedder is not None
        self.prompts, self.decoder = prompts, lm.embedder.family.decoder(lm.model)
        pictures = list({picture for prompt in prompts for picture in prompt.pictures})
        self.tree = PrefixTree.of([prompt.tokens for prompt in prompts], pictures)
        nodes = np.arange(len(self.tree))
        inputs = lm.embedder.inputs(lm.model, self.tree, nodes[None])
        positions = inputs["position_ids"]
        # Qwen's first row holds plain positions, which are for masks alone.
        self.positions: Tensor = positions[1:] if positions.ndim == 3 else positions
        states = inputs["inputs_embeds"][0]
        self.forward = LayerwiseForward(self.decoder, self.tree, nodes, states, self.positions)

    def entries(self, layer: int) -> Tensor:
        while (done := len(self.forward.entries)) <= layer:
            self.forward.run_layer(done)
        return self.forward.entries[layer]


@dataclass(frozen=True, eq=False)
class ContinuationTree:
    """A tree of sequences, each of which is some of a prompt's tokens and then new ones."""

    tree: PrefixTree  # a prompt's tokens are negative in it, and new ones are not
    prompt_of_node: Indices
    offsets: Indices  # in its prompt; for a new token, its distance from the prompt's last

    @classmethod
    def of(cls, survivors: Sequence[Indices], tails: Sequence[tuple[int, Ids]]) -> Self:
        """`tails` are (number of a prompt, new tokens). Only tails of one prompt share nodes."""
        tree = PrefixTree.of(
            [np.concatenate([np.full(len(survivors[n]), -1 - n), ids]) for n, ids in tails]
        )
        prompt_of_node, offsets = np.zeros((2, len(tree)), np.int64)
        for path, (number, ids) in zip(tree.paths, tails, strict=True):
            prompt_of_node[path] = number
            offsets[path] = np.concatenate([survivors[number], np.arange(len(ids)) + 1])
        return cls(tree, prompt_of_node, offsets)


class ContinuationForward:
    """The new tokens of the second tree. Of the prompts they see only what that tree holds."""

    def __init__(
        self,
        prompt_pass: PromptForward,
        continuation: ContinuationTree,
        embed: Callable[[Ids], Tensor],
    ) -> None:
        self._prompts, self._tree = prompt_pass, continuation.tree
        prompt_of, offsets = continuation.prompt_of_node, continuation.offsets
        is_new, device = self._tree.tokens >= 0, prompt_pass.positions.device
        self.new = np.flatnonzero(is_new)
        # Each node's source in the first tree. For a new token, that is its prompt's last node.
        paths = prompt_pass.tree.paths
        lengths = np.array([len(path) for path in paths])
        starts = lengths.cumsum() - lengths
        within = np.where(is_new, lengths[prompt_of] - 1, offsets)
        sources = np.concatenate(paths)[starts[prompt_of] + within]
        self._sources = torch.tensor(sources[~is_new], device=device)
        self._order = torch.tensor(np.argsort(is_new, kind="stable").argsort(), device=device)
        # Survivors keep their positions, and new tokens go on from the prompt's last.
        steps = torch.tensor(np.where(is_new, offsets, 0), device=device)
        self._positions = prompt_pass.positions[..., sources] + steps
        self.forward = self._forward_of(self.new, embed(self._tree.tokens[self.new]))

    def run_layer(self, layer: int, *, keep_queries: bool = False) -> None:
        borrowed = self._prompts.entries(layer)[:, :, self._sources]
        join = partial(self._joined, borrowed, dim=2)
        self.forward.run_layer(layer, join, keep_queries=keep_queries)

    def with_survivors(self) -> LayerwiseForward:
        """Go on as one tree, without the pruned tokens. Both must be at the same layer."""
        survivors = self._prompts.forward.states[self._sources]
        states = self._joined(survivors, self.forward.states, 0)
        forward = self._forward_of(np.arange(len(self._tree)), states)
        forward.entries = self.forward.entries
        return forward

    def _forward_of(self, nodes: Indices, states: Tensor) -> LayerwiseForward:
        positions = self._positions[..., nodes]
        return LayerwiseForward(self._prompts.decoder, self._tree, nodes, states, positions)

    def _joined(self, old: Tensor, new: Tensor, dim: int) -> Tensor:
        both = torch.cat([old, new.to(old.dtype)], dim) if new.numel() else old
        return both.index_select(dim, self._order)

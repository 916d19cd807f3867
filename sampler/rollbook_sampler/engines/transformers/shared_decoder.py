"""Decoding many requests together, with each prompt's keys and values held and read once.

The model runs as it is, on one flat row and with no cache of its own. Its attention layers call
back here, and this module keeps the cache in two pools: a slot for each prompt, and a slot for each
row's reply. The rows of a group point at the same prompt slot, so a fork copies only a reply.

New sequences are prefilled as a prefix tree, in which a token that several share is one node. The
nodes that the prefix cache holds are copied from it, and only the rest go through the model.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, zip_longest

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.fast_paths import SHARED_DECODING, same, why_not
from rollbook_core.models.kernels.attention import TreeAttention
from rollbook_core.models.prefix_tree import Indices, PrefixTree, pack
from rollbook_core.types import Experts, Ids, MediaItem
from rollbook_sampler.engines.transformers.decode_step import Rows, decode
from rollbook_sampler.engines.transformers.expert_log import ExpertLog
from rollbook_sampler.engines.transformers.graphs import Graphs
from rollbook_sampler.engines.transformers.kv_pool import KvPool
from rollbook_sampler.engines.transformers.prefix_cache import PrefixCache

PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
_CHUNKS_IN_A_TREE = 32  # with a cache, most of a tree is not run


def can_share_prompts(lm: CausalLM) -> bool:
    """Whether decoding here gives what the model gives by itself. If not, the user is told."""
    if not lm.takes_callback:
        return lm.decide(SHARED_DECODING, "that needs tree attention")
    return lm.decide(SHARED_DECODING, why_not(_rows_stay_apart, lm))


def _rows_stay_apart(lm: CausalLM, first: int) -> str | None:
    """Twins are decoded in one step with another row between them, so they round alike."""
    tokens, decoder = first + np.arange(5, dtype=np.int32), SharedDecoder(lm, PrefixCache(0))
    prompts = tokens[:1], tokens[2:], tokens[:1]
    decoder.add([(prompt, [tokens[:0]]) for prompt in prompts], ())
    twin, other, second_twin = decoder.advance([0, 1, 2], [first + 1] * 3)
    if not same(second_twin, twin) or same(other, twin):
        return "a row's state does not follow from its own prompt alone"
    # A whole pass runs other kernels, which only float32 is precise enough to compare.
    is_precise = lm.model.dtype == torch.float32
    if is_precise and not same(twin, lm.tree_states(PrefixTree.of([tokens[:2]]))[-1]):
        return "a decode step gives other states than a whole pass"
    return None


class SharedDecoder:
    def __init__(
        self,
        lm: CausalLM,
        cache: PrefixCache,
        graphs: Graphs | None = None,
        experts: ExpertLog | None = None,
    ) -> None:
        self._lm, self._cache, self._graphs, self.experts = lm, cache, graphs, experts
        self._prompts, self._replies = KvPool(), KvPool()
        self.clear()

    def clear(self) -> None:
        """The pools keep their memory, to which recorded graphs point."""
        self._prompts.lengths, self._replies.lengths = [], []
        self._prompt_of: list[int] = []  # each row's slot in `_prompts`
        self._reply_of: list[int] = []  # and in `_replies`
        self._shifts: list[int] = []  # of its positions: a picture may take fewer than its tokens
        if self.experts:
            self.experts.rows = []

    def add(self, groups: list[tuple[Ids, list[Ids]]], pictures: Sequence[MediaItem]) -> Tensor:
        sequences = [[np.concatenate([prompt, r]) for r in replies] for prompt, replies in groups]
        chunk = PREFILL_TOKENS[self._lm.device.type]
        prompt_slots: dict[int, int] = {}
        added: dict[tuple[int, int], tuple[int, Tensor]] = {}
        routed: dict[tuple[int, int], Experts] = {}
        for members in pack(sequences, chunk * (_CHUNKS_IN_A_TREE if self._cache.max_bytes else 1)):
            tree = PrefixTree.of([sequences[group][member] for group, member in members], pictures)
            states, entries, chosen = _prefill(self._lm, tree, self._cache, chunk, self.experts)
            for (group, member), path, state in zip(members, tree.paths, states, strict=True):
                nodes, split = self._lm.tensor(path), len(groups[group][0])
                if group not in prompt_slots:
                    prompt_slots[group] = self._prompts.append(entries[..., nodes[:split], :])
                slot = self._replies.append(entries[..., nodes[split:], :])
                added[group, member] = slot, state
                if chosen is not None:
                    routed[group, member] = chosen[path]
        rows = sorted(added)
        if self.experts:
            self.experts.rows += [[routed[row]] for row in rows]
        self._prompt_of += [prompt_slots[group] for group, _ in rows]
        self._reply_of += [added[row][0] for row in rows]
        shifts = [self._lm.shift_after(prompt, pictures) for prompt, _ in groups]
        self._shifts += [shifts[group] for group, _ in rows]
        for row, (group, member) in enumerate(rows, len(self._reply_of) - len(rows)):
            self.remember(row, sequences[group][member])
        return torch.stack([added[row][1] for row in rows])

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        self._reply_of = self._replies.keep([self._reply_of[row] for row in parents])
        prompts = [self._prompt_of[row] for row in parents]
        in_use = sorted(set(prompts))
        moved = dict(zip(in_use, self._prompts.keep(in_use), strict=True))
        self._prompt_of = [moved[slot] for slot in prompts]
        self._shifts = [self._shifts[row] for row in parents]

        # The model runs in slot order, so that attention reads the pool in place.
        by_row = np.array([tokens, self._prompt_of, self._shifts])
        latest, slots, shifts = by_row[:, np.argsort(self._reply_of)]
        prompt_lengths = np.array(self._prompts.lengths)[slots]
        reply_lengths = np.array(self._replies.lengths)
        self._replies.extend()
        positions = prompt_lengths + reply_lengths + shifts
        rows = Rows(latest, positions, slots, prompt_lengths, reply_lengths)
        states, chosen = self._decode(rows)
        if self.experts and chosen is not None:
            self.experts.advance(parents, chosen[self._reply_of])
        return states[self._reply_of]

    def _decode(self, rows: Rows) -> tuple[Tensor, Experts | None]:
        graphs = self._graphs if self._graphs and self._graphs.is_usable else None
        shape = rows.shape().rounded_up() if graphs else rows.shape()
        prompts = self._prompts.layers(shape.prompts, shape.prompt_length)
        replies = self._replies.layers(shape.rows, shape.reply_length)
        inputs = rows.as_inputs(shape)
        if graphs:
            step = partial(graphs.decode, shape, prompts, replies, inputs)
        else:
            step = partial(decode, self._lm, prompts, replies, inputs.to(prompts.device))
        if self.experts is None:
            return step(), None
        return self.experts.run(step, shape.rows if graphs else None)

    def remember(self, row: int, tokens: Ids) -> None:
        experts = np.concatenate(self.experts.rows[row]) if self.experts else None
        self._cache.add(tokens, partial(self._entries_from, row), experts)

    def _entries_from(self, row: int, start: int) -> Tensor:
        prompt = self._prompts.entries(self._prompt_of[row])
        reply = self._replies.entries(self._reply_of[row])
        skipped = max(0, start - prompt.shape[-2])
        return torch.cat([prompt[..., start:, :], reply[..., skipped:, :]], dim=-2)


def _prefill(
    lm: CausalLM, tree: PrefixTree, cache: PrefixCache, chunk: int, log: ExpertLog | None
) -> tuple[Tensor, Tensor, Experts | None]:
    """Return each sequence's last state, and the nodes' entries and experts.

    The entries are [layers, 2, heads, nodes, width].
    """
    entries, is_new = None, np.ones(len(tree), bool)
    routed: list[tuple[Indices, Experts]] = []
    for nodes, piece, experts in _cached_pieces(tree, cache):
        if is_new[nodes].any():
            if entries is None:
                entries = piece.new_zeros(*piece.shape[:3], len(tree), piece.shape[-1])
            entries[..., lm.tensor(nodes), :] = piece
            is_new[nodes] = False
            if experts is not None:
                routed.append((nodes, experts))
    last = [path[-1] for path in tree.paths]
    is_new[last] = True  # their states are needed, and the cache has none
    new = np.flatnonzero(is_new)
    layers = [] if entries is None else list(entries)
    size = max(chunk, *map(len, tree.paths))
    # In depth-first order, a chunk attends only to itself and to what came before it.
    states = []
    for nodes in np.split(new, range(size, len(new), size)):
        forward = partial(_run_nodes, lm, tree, nodes, layers)
        own, experts = log.run(forward) if log else (forward(), None)
        states.append(own)
        if experts is not None:
            routed.append((nodes, experts))
    wanted = lm.tensor(np.searchsorted(new, last))
    entries = torch.stack(layers) if entries is None else entries
    return torch.cat(states)[wanted], entries, _by_node(routed, len(tree)) if log else None


def _by_node(routed: list[tuple[Indices, Experts]], length: int) -> Experts:
    """A node that was cached and then run again has the experts of that run."""
    found = np.empty_like(routed[0][1], shape=(length, *routed[0][1].shape[1:]))
    for nodes, experts in routed:
        found[nodes] = experts
    return found


def _cached_pieces(
    tree: PrefixTree, cache: PrefixCache
) -> Iterator[tuple[Indices, Tensor, Experts | None]]:
    for path in tree.paths:
        tokens = tree.tokens[path]
        for piece, experts in zip_longest(cache.find(tokens), cache.find_experts(tokens)):
            nodes, path = np.split(path, [piece.shape[-2]])
            yield nodes, piece, experts


def _run_nodes(lm: CausalLM, tree: PrefixTree, nodes: Indices, layers: list[Tensor]) -> Tensor:
    """Return these nodes' states, and write their keys and values into `layers`."""
    attention, places = TreeAttention(tree, lm.device, nodes), lm.tensor(nodes)
    numbers = count()

    def attend(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        if (number := next(numbers)) == len(layers):
            layers.append(key.new_zeros(2, key.shape[1], len(tree), key.shape[3]))
        layer = layers[number]
        layer[:, :, places] = torch.cat([key, value])
        return attention(query, layer[:1], layer[1:], scaling)

    return lm.attended_states(lm.inputs(tree, nodes[None]), attend)

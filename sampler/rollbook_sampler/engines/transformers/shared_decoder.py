"""Decoding many requests together, with each prompt's keys and values held and read once.

The model runs as it is, on one flat row and with no cache of its own. Its attention layers call
back here, and this module keeps the cache in two pools: a slot for each prompt, and a slot for each
row's reply. The rows of a group point at the same prompt slot, so a fork copies only a reply.
A row's slot also has its recurrent state, if the model has one. prefill.py runs new sequences.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.fast_paths import (
    PREFIX_SHARING,
    SHARED_DECODING,
    attend_to_nothing,
    same,
    short_row,
    why_not,
)
from rollbook_core.models.kernels.attention import LayerOptions
from rollbook_core.models.prefix_tree import PrefixTree, pack
from rollbook_core.types import Experts, Ids, MediaItem
from rollbook_sampler.engines.transformers.decode_step import (
    Memory,
    Rows,
    attention_weights,
    decode,
)
from rollbook_sampler.engines.transformers.expert_log import ExpertLog
from rollbook_sampler.engines.transformers.graphs import Graphs
from rollbook_sampler.engines.transformers.kv_pool import KvLayout, KvPool
from rollbook_sampler.engines.transformers.prefill import Prefill
from rollbook_sampler.engines.transformers.prefix_cache import PrefixCache

PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
_CHUNKS_IN_A_TREE = 32  # with a cache, most of a tree is not run


def can_share_prompts(lm: CausalLM) -> bool:
    """Whether decoding here gives what the model gives by itself. If not, the user is told."""
    if not (lm.calls_back and lm.is_on(PREFIX_SHARING)):
        return lm.decide(SHARED_DECODING, "that needs tree attention")
    reason = why_not(_scores_are_understood, lm) or why_not(_rows_stay_apart, lm)
    return lm.decide(SHARED_DECODING, reason)


def _scores_are_understood(lm: CausalLM, first: int) -> str | None:
    """A layer's own code must do no more than cap scores and add sinks, as a step does.

    Both sides get the same float32 numbers, whatever the model's precision.
    """
    agreements = []

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: LayerOptions) -> Tensor:
        if layer.own_code:
            generator = torch.Generator().manual_seed(first)
            q, k, v = (
                torch.randn(each.shape, generator=generator).to(each.device)
                for each in (query[:, :, :1], key, value)
            )
            for gain in (1, 30):  # sinks show among small scores, and a cap among large ones
                scores = (gain * q).view(1, k.shape[1], -1, k.shape[3]) @ k.mT
                ours = attention_weights(scores, scores.new_zeros(()), layer) @ v
                agreements.append(
                    same(ours.flatten(), layer.own_code(gain * q, k, v, None).flatten())
                )
        return attend_to_nothing(query, key, value, layer)

    lm.attended_states(short_row(lm, first, 8), attend)
    return None if all(agreements) else "its attention does more than cap scores and add sinks"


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


class _NewRow(NamedTuple):
    prompt_slot: int
    reply_slot: int
    shift: int
    output: Tensor
    experts: Experts | None


class SharedDecoder:
    def __init__(
        self,
        lm: CausalLM,
        cache: PrefixCache,
        graphs: Graphs | None = None,
        experts: ExpertLog | None = None,
    ) -> None:
        self._lm, self._cache, self._graphs, self.experts = lm, cache, graphs, experts
        self._layout = KvLayout.of(lm)
        self._prompts = KvPool(self._layout, lm.model.dtype, lm.device)
        self._replies = KvPool(self._layout, lm.model.dtype, lm.device)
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
        lm, chunk = self._lm, PREFILL_TOKENS[self._lm.device.type]
        keys = [[lm.rope.keys(each) for each in group] for group in sequences]
        prompt_slots: dict[tuple[int, int], int] = {}  # by group and LongRoPE's mark
        added: dict[tuple[int, int], _NewRow] = {}
        for members in pack(keys, chunk * (_CHUNKS_IN_A_TREE if self._cache.max_bytes else 1)):
            own = [sequences[group][member] for group, member in members]
            done = Prefill(lm, own, pictures, self._cache).run(chunk, self.experts)
            for (group, member), path, output in zip(
                members, done.paths, done.outputs, strict=True
            ):
                prompt, nodes, mark = groups[group][0], lm.tensor(path), lm.rope.mark(len(path))
                if (group, mark) not in prompt_slots:
                    prompt_slots[group, mark] = self._prompts.append(
                        done.entries[nodes[: len(prompt)]]
                    )
                added[group, member] = _NewRow(
                    prompt_slots[group, mark],
                    self._replies.append(
                        done.entries[nodes[len(prompt) :]], done.states.get(path[-1])
                    ),
                    lm.shift_after(prompt, pictures) + mark,
                    output,
                    None if done.experts is None else done.experts[path],
                )
        rows = [added[key] for key in sorted(added)]
        if self.experts:
            self.experts.rows += [[row.experts] for row in rows if row.experts is not None]
        self._prompt_of += [row.prompt_slot for row in rows]
        self._reply_of += [row.reply_slot for row in rows]
        self._shifts += [row.shift for row in rows]
        return torch.stack([row.output for row in rows])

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
        prompts, _ = self._prompts.view(shape.prompts, shape.prompt_length)
        replies, states = self._replies.view(shape.rows, shape.reply_length)
        memory, inputs = (
            Memory(shape, self._layout, prompts, replies, states),
            rows.as_inputs(shape),
        )
        if graphs:
            step = partial(graphs.decode, memory, inputs)
        else:
            step = partial(decode, self._lm, memory, inputs.to(self._lm.device))
        if self.experts is None:
            return step(), None
        return self.experts.run(step, shape.rows if graphs else None)

    def remember(self, row: int, tokens: Ids) -> None:
        experts = np.concatenate(self.experts.rows[row]) if self.experts else None
        keys = self._lm.rope.keys(tokens)
        self._cache.add(keys, partial(self._entries_from, row), experts)
        self._cache.add_state(keys, self._replies.state(self._reply_of[row]))

    def _entries_from(self, row: int, start: int) -> Tensor:
        prompt, reply = self._prompt_of[row], self._reply_of[row]
        skipped = max(0, start - self._prompts.lengths[prompt])
        return torch.cat(
            [self._prompts.entries(prompt, start), self._replies.entries(reply, skipped)]
        )

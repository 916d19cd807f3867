"""One decode step: a new token in every row attends to its group's prompt and to its own reply.

Prompts and replies are in separate pools, so attention has two parts, joined before the softmax.
For the prompt's part, the queries of a group's rows are gathered side by side. The prompt's keys
and values are then read once for the group, not once for each row.
A layer with a short window reads only the end of each. A layer with a recurrent state takes the
rows as a batch of single tokens, and overwrites their states.

A step reads nothing back from the device, and its inputs are one tensor. So it can be recorded once
for a shape, and replayed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.kernels import compiled
from rollbook_core.models.kernels.attention import LayerOptions
from rollbook_core.models.kernels.compiled.attention import decode_attention
from rollbook_core.models.kernels.recurrent import Mixer, State, of_layer
from rollbook_core.models.prefix_tree import Indices
from rollbook_sampler.engines.transformers.kv_pool import KvLayout


class Shape(NamedTuple):
    rows: int
    prompts: int
    group_size: int  # the most rows that one prompt has
    prompt_length: int
    reply_length: int

    def rounded_up(self) -> "Shape":
        """To powers of two, then to multiples of 256: few shapes, and little memory wasted."""
        sizes = map(max, self, Shape(1, 1, 1, prompt_length=64, reply_length=64))
        return Shape(*map(_round_up, sizes))


def _round_up(size: int) -> int:
    power_of_two = 1 << (size - 1).bit_length()
    return min(power_of_two, math.ceil(size / 256) * 256)


class Rows(NamedTuple):
    """An entry for each row, in the order of the replies' slots."""

    tokens: Indices
    positions: Indices
    prompts: Indices  # their slots
    prompt_lengths: Indices
    reply_lengths: Indices  # before this token

    def shape(self) -> Shape:
        members = np.bincount(self.prompts)
        sizes = members.max(), self.prompt_lengths.max(), self.reply_lengths.max() + 1
        return Shape(len(self.tokens), len(members), *map(int, sizes))

    def as_inputs(self, shape: Shape) -> Tensor:
        """Rows that only fill the shape are zeros, and write to slots that nothing uses."""
        # A row's rank is the number of earlier rows that have its prompt.
        ranks = np.tril(self.prompts[:, None] == self.prompts, -1).sum(-1)
        group_rows = np.zeros((shape.prompts, shape.group_size), np.int64)
        group_rows[self.prompts, ranks] = np.arange(len(ranks))
        columns = np.pad(np.stack([*self, ranks]), ((0, 0), (0, shape.rows - len(ranks))))
        return torch.from_numpy(np.concatenate([columns.ravel(), group_rows.ravel()]))


class Memory(NamedTuple):
    """The pools, cut to a step's shape. A group is [tensors, slots, heads, positions, width]."""

    shape: Shape
    layout: KvLayout
    prompts: list[Tensor]
    replies: list[Tensor]
    states: State

    def tensors(self) -> list[Tensor]:
        return [*self.prompts, *self.replies, *self.states.values()]


def decode(lm: CausalLM, memory: Memory, inputs: Tensor) -> Tensor:
    """Return each row's state, and add its token to what `memory` holds of the replies."""
    end = (len(Rows._fields) + 1) * memory.shape.rows
    columns, group_rows = inputs[:end].view(-1, memory.shape.rows), inputs[end:]
    attention = _Attention(memory, columns[2:], group_rows.view(memory.shape.prompts, -1))

    def recur(layer: int, mixer: Mixer, inputs: Tensor) -> Tensor:
        outputs, after = mixer(inputs.transpose(0, 1), of_layer(memory.states, layer))
        for key, part in after.items():
            if part is not memory.states[key]:
                memory.states[key].copy_(part)
        return outputs.transpose(0, 1)

    tokens = {"tokens": columns[:1], "position_ids": columns[1:2]}
    return lm.attended_states(tokens, attention, recur)


def attention_weights(scores: Tensor, mask: Tensor, layer: LayerOptions) -> Tensor:
    """Take float32 products, as [rows, key heads, queries of each key head, keys]."""
    # The scale is applied in float32, as scaling the queries would round them again.
    if layer.softcap:
        scores = mask.add((scores * (layer.scale / layer.softcap)).tanh(), alpha=layer.softcap)
    else:
        scores = mask.add(scores, alpha=layer.scale)
    if layer.sinks is None:
        return scores.softmax(-1)
    sinks = layer.sinks.float().view(*scores.shape[1:3], 1).expand(len(scores), -1, -1, -1)
    return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


class _Visible(NamedTuple):
    """What the layers of one window read: [slots, count] positions, or None for all."""

    in_prompts: Tensor | None
    in_replies: Tensor | None
    mask: Tensor


class _Attention:
    def __init__(self, memory: Memory, columns: Tensor, group_rows: Tensor) -> None:
        self._groups, self._prompt_lengths, self._offsets, self._ranks = columns
        self._columns = columns
        self._memory, self._layers, self._group_rows = (
            memory,
            iter(memory.layout.layers),
            group_rows,
        )
        self._rows = self._counting(memory.shape.rows)
        self._by_window: dict[int | None, _Visible] = {}
        self._by_heads: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerOptions) -> Tensor:
        """Take [1, heads, rows, width] projections and return [1, rows, heads, width]."""
        places, memory = next(self._layers), self._memory
        pools = [each[g][index] for each in (memory.prompts, memory.replies) for g, index in places]
        is_plain = not (layer.window or layer.softcap) and layer.sinks is None
        if is_plain and key.shape == value.shape and compiled.takes(query, key, value, pools[0]):
            return decode_attention((query, key, value), pools, self._columns, layer.scale)
        if layer.window not in self._by_window:
            self._by_window[layer.window] = self._visible(layer.window)
        in_prompts, in_replies, mask = self._by_window[layer.window]
        held = []
        for prompts, replies, latest in zip(pools[:2], pools[2:], (key, value), strict=True):
            replies[self._rows, :, self._offsets] = latest[0].transpose(0, 1).to(replies)
            held.append((_at(prompts, in_prompts), _at(replies, in_replies)))
        (prompt_keys, reply_keys), (prompt_values, reply_values) = held

        # [rows, key heads, queries of each key head, width]
        query = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)).to(reply_keys)
        scores = [self._times_prompt(query, prompt_keys.mT, _scores), _scores(query, reply_keys.mT)]
        weights = attention_weights(torch.cat(scores, dim=-1), mask, layer).to(query)
        on_prompt, on_reply = weights.split([score.shape[-1] for score in scores], dim=-1)
        output = self._times_prompt(on_prompt, prompt_values) + on_reply @ reply_values
        return output.flatten(1, 2)[None]

    def _visible(self, window: int | None) -> _Visible:
        shape, lengths = self._memory.shape, self._prompt_lengths[:, None]
        offsets = self._offsets[:, None]
        in_prompts = self._last(window, shape.prompt_length, lengths[self._group_rows[:, 0]])
        in_replies = self._last(window, shape.reply_length, offsets + 1)
        prompt = (
            self._counting(shape.prompt_length) if in_prompts is None else in_prompts[self._groups]
        )
        reply = self._counting(shape.reply_length) if in_replies is None else in_replies
        is_held = torch.cat([prompt < lengths, reply <= offsets], dim=-1)
        if window:
            is_held &= torch.cat([lengths + offsets - prompt, offsets - reply], dim=-1) < window
        return _Visible(in_prompts, in_replies, is_held.float().log()[:, None, None])

    def _last(self, window: int | None, room: int, lengths: Tensor) -> Tensor | None:
        """Return the last positions of each slot, if copying those beats reading all."""
        if not window or room < 3 * window:
            return None
        return (lengths - window).clamp(min=0) + self._counting(window)

    def _counting(self, count: int) -> Tensor:
        return torch.arange(count, device=self._offsets.device)

    def _regrouping(self, heads: int) -> tuple[Tensor, Tensor]:
        """Return indices from [rows, heads] to [prompts, heads, group size] and back, flattened."""
        if heads not in self._by_heads:
            head, group_size = self._counting(heads), self._group_rows.shape[1]
            to_groups = self._group_rows[:, None] * heads + head[:, None]
            to_rows = (self._groups[:, None] * heads + head) * group_size + self._ranks[:, None]
            self._by_heads[heads] = to_groups.flatten(), to_rows.flatten()
        return self._by_heads[heads]

    def _times_prompt(
        self,
        by_row: Tensor,
        by_group: Tensor,
        multiply: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
    ) -> Tensor:
        """Multiply each row by its group's matrix, reading that matrix once for the group."""
        rows, heads, queries, width = by_row.shape
        to_groups, to_rows = self._regrouping(heads)
        grouped = by_row.flatten(0, 1).index_select(0, to_groups)
        product = multiply(grouped.view(len(by_group), heads, -1, width), by_group)
        by_rank = product.view(-1, queries, product.shape[-1])
        return by_rank.index_select(0, to_rows).unflatten(0, (rows, heads))


def _at(slots: Tensor, positions: Tensor | None) -> Tensor:
    """Take [slots, count] positions from [slots, heads, positions, width] keys or values."""
    if positions is None:
        return slots
    slot, head = (torch.arange(size, device=slots.device) for size in slots.shape[:2])
    return slots[slot[:, None, None], head[:, None], positions[:, None]]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Multiply into float32. Qwen2's scores reach thousands, where bfloat16 steps by 8."""
    if keys.is_cpu or keys.dtype == torch.float32:
        return queries.float() @ keys.float()
    # A GPU adds up in float32 anyway, so this reads the pool in place and only writes wider.
    product = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1), out_dtype=torch.float32)
    return product.unflatten(0, keys.shape[:2])

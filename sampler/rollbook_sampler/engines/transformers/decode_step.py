"""One decode step: a new token in every row attends to its group's prompt and to its own reply.

Prompts and replies are in separate pools, so attention has two parts, joined before the softmax.
For the prompt's part, the queries of a group's rows are gathered side by side. The prompt's keys
and values are then read once for the group, not once for each row.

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
from rollbook_core.models.prefix_tree import Indices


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


def decode(lm: CausalLM, prompts: Tensor, replies: Tensor, inputs: Tensor) -> Tensor:
    """Return each row's state, and write its keys and values into `replies`.

    The pools' views are [layers, 2, slots, heads, positions, width], of the inputs' shape.
    """
    end = (len(Rows._fields) + 1) * replies.shape[2]
    columns, group_rows = inputs[:end].view(-1, replies.shape[2]), inputs[end:]
    attention = _Attention(prompts, replies, columns[2:], group_rows.view(prompts.shape[2], -1))
    return lm.attended_states({"tokens": columns[:1], "position_ids": columns[1:2]}, attention)


class _Attention:
    def __init__(
        self, prompts: Tensor, replies: Tensor, columns: Tensor, group_rows: Tensor
    ) -> None:
        groups, prompt_lengths, self._offsets, ranks = columns
        self._layers = zip(prompts, replies, strict=True)
        heads, group_size, device = replies.shape[3], group_rows.shape[1], columns.device
        self._rows = torch.arange(len(groups), device=device)
        head = torch.arange(heads, device=device)
        # Between [rows, heads] and [prompts, heads, group size], both flattened.
        self._to_groups = (group_rows[:, None] * heads + head[:, None]).flatten()
        self._to_rows = ((groups[:, None] * heads + head) * group_size + ranks[:, None]).flatten()
        hidden = [
            torch.arange(prompts.shape[-2], device=device) >= prompt_lengths[:, None],
            torch.arange(replies.shape[-2], device=device) > self._offsets[:, None],
        ]
        self._mask = (~torch.cat(hidden, dim=-1)).float().log()[:, None, None]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        """Take [1, heads, rows, width] projections and return [1, rows, heads, width]."""
        (prompt_keys, prompt_values), (reply_keys, reply_values) = next(self._layers)
        reply_keys[self._rows, :, self._offsets] = key[0].transpose(0, 1).to(reply_keys)
        reply_values[self._rows, :, self._offsets] = value[0].transpose(0, 1).to(reply_values)

        # [rows, key heads, queries of each key head, width]
        query = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        scores = [self._times_prompt(query, prompt_keys.mT, _scores), _scores(query, reply_keys.mT)]
        # The scale is applied in float32, as scaling the queries would round them again.
        weights = self._mask.add(torch.cat(scores, dim=-1), alpha=scaling).softmax(-1).to(query)
        on_prompt, on_reply = weights.split([score.shape[-1] for score in scores], dim=-1)
        output = self._times_prompt(on_prompt, prompt_values) + on_reply @ reply_values
        return output.flatten(1, 2)[None]

    def _times_prompt(
        self,
        by_row: Tensor,
        by_group: Tensor,
        multiply: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
    ) -> Tensor:
        """Multiply each row by its group's matrix, reading that matrix once for the group."""
        rows, heads, queries, width = by_row.shape
        grouped = by_row.flatten(0, 1).index_select(0, self._to_groups)
        product = multiply(grouped.view(len(by_group), heads, -1, width), by_group)
        by_rank = product.view(-1, queries, product.shape[-1])
        return by_rank.index_select(0, self._to_rows).unflatten(0, (rows, heads))


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Multiply into float32. Qwen2's scores reach thousands, where bfloat16 steps by 8."""
    if keys.is_cpu or keys.dtype == torch.float32:
        return queries.float() @ keys.float()
    # A GPU adds up in float32 anyway, so this reads the pool in place and only writes wider.
    product = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1), out_dtype=torch.float32)
    return product.unflatten(0, keys.shape[:2])

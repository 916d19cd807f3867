"""Decoding many requests together, with each prompt's keys and values held and read once.

The model runs as it is, on one flat row and with no cache of its own. Its attention layers call
back here, and this module keeps the cache.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollbook_core.network import Network
from rollbook_core.prefix_tree import PrefixTree, pack
from rollbook_core.records import Ids, Picture
from rollbook_sampler.engines.transformers.kv_pool import KvPool
from rollbook_sampler.engines.transformers.prefill import prefill
from rollbook_sampler.engines.transformers.prefix_cache import PrefixCache

PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
_CHUNKS_IN_A_TREE = 32  # with a cache, most of a tree is not run


def can_share_prompts(network: Network) -> bool:
    """Whether decoding here gives what the model gives by itself."""
    if not network.takes_callback or network.tree_budget(4) < 4:
        return False
    tokens, decoder = np.array([5, 6, 7, 8], np.int32), SharedDecoder(network, PrefixCache(0))
    try:
        decoder.add([(tokens[:3], [tokens[:0]])], ())
        decoded = decoder.advance([0], [8])
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    return network.agrees(decoded, network.tree_states(PrefixTree.of([tokens]))[-1:])


class SharedDecoder:
    def __init__(self, network: Network, cache: PrefixCache) -> None:
        self._network, self._cache = network, cache
        self.clear()

    def clear(self) -> None:
        self._prompts, self._replies = KvPool(), KvPool()
        self._prompt_of: list[int] = []  # each row's slot in `_prompts`
        self._reply_of: list[int] = []  # and in `_replies`
        self._shifts: list[int] = []  # of its positions, which pictures may use sparingly

    def add(self, groups: list[tuple[Ids, list[Ids]]], pictures: Sequence[Picture]) -> Tensor:
        families = [[np.concatenate([prompt, r]) for r in replies] for prompt, replies in groups]
        chunk = PREFILL_TOKENS[self._network.device.type]
        prompt_slots: dict[int, int] = {}
        added: dict[tuple[int, int], tuple[int, Tensor]] = {}
        for members in pack(families, chunk * (_CHUNKS_IN_A_TREE if self._cache.max_bytes else 1)):
            tree = PrefixTree.of([families[group][member] for group, member in members], pictures)
            states, entries = prefill(self._network, tree, self._cache, chunk)
            for (group, member), path, state in zip(members, tree.paths, states, strict=True):
                nodes, split = self._network.tensor(path), len(groups[group][0])
                if group not in prompt_slots:
                    prompt_slots[group] = self._prompts.append(entries[..., nodes[:split], :])
                slot = self._replies.append(entries[..., nodes[split:], :])
                added[group, member] = slot, state
        rows = sorted(added)
        self._prompt_of += [prompt_slots[group] for group, _ in rows]
        self._reply_of += [added[row][0] for row in rows]
        shifts = [self._network.shift_after(prompt, pictures) for prompt, _ in groups]
        self._shifts += [shifts[group] for group, _ in rows]
        for row, (group, member) in enumerate(rows, len(self._reply_of) - len(rows)):
            self.remember(row, families[group][member])
        return torch.stack([added[row][1] for row in rows])

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        self._reply_of = self._replies.keep([self._reply_of[row] for row in parents])
        prompts = [self._prompt_of[row] for row in parents]
        in_use = sorted(set(prompts))
        moved = dict(zip(in_use, self._prompts.keep(in_use), strict=True))
        self._prompt_of = [moved[slot] for slot in prompts]
        self._shifts = [self._shifts[row] for row in parents]

        # The model runs in slot order, so that attention reads the pool in place.
        order = np.argsort(self._reply_of)
        step = _DecodeStep(self._prompts, self._replies, np.array(self._prompt_of)[order])
        row, shifts = self._network.tensor(np.array([tokens, self._shifts])[:, None, order])
        inputs = {"tokens": row, "position_ids": step.positions + shifts}
        return self._network.attended_states(inputs, step.attend)[self._reply_of]

    def remember(self, row: int, tokens: Ids) -> None:
        self._cache.add(tokens, partial(self._entries_from, row))

    def _entries_from(self, row: int, start: int) -> Tensor:
        prompt = self._prompts.entries(self._prompt_of[row])
        reply = self._replies.entries(self._reply_of[row])
        skipped = max(0, start - prompt.shape[-2])
        return torch.cat([prompt[..., start:, :], reply[..., skipped:, :]], dim=-2)


class _DecodeStep:
    """One new token in every row, attending to its group's prompt and then to its own reply."""

    def __init__(self, prompts: KvPool, replies: KvPool, prompt_of: Any) -> None:
        self._offsets = torch.tensor(replies.lengths)
        replies.extend()
        self._prompts, self._replies = prompts.layers(), replies.layers()
        device = self._prompts.device
        self._rows = torch.arange(len(prompt_of), device=device)
        self._offsets = self._offsets.to(device)
        self._group = torch.tensor(prompt_of, device=device)
        # A row's seat is its rank among its group's rows.
        same_group = self._group[:, None] == self._group
        self._seat = same_group.tril(-1).sum(-1)
        self._seats = int(self._seat.max()) + 1
        prompt_lengths = torch.tensor(prompts.lengths, device=device)[self._group]
        self.positions = prompt_lengths + self._offsets
        hidden = [
            torch.arange(self._prompts.shape[-2], device=device) >= prompt_lengths[:, None],
            torch.arange(self._replies.shape[-2], device=device) > self._offsets[:, None],
        ]
        self._mask = torch.where(torch.cat(hidden, dim=-1), -torch.inf, 0.0)[:, None, None]
        self._layer = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        """Take [1, heads, rows, width] projections and return [1, rows, heads, width]."""
        prompt_keys, prompt_values = self._prompts[self._layer]
        reply_keys, reply_values = self._replies[self._layer]
        self._layer += 1
        reply_keys[self._rows, :, self._offsets] = key[0].transpose(0, 1).to(reply_keys)
        reply_values[self._rows, :, self._offsets] = value[0].transpose(0, 1).to(reply_values)

        # [rows, key heads, queries of each key head, width]
        query = (query[0].transpose(0, 1) * scaling).unflatten(1, (key.shape[1], -1))
        scores = [self._times_prompt(query, prompt_keys.mT), query @ reply_keys.mT]
        weights = (torch.cat(scores, dim=-1) + self._mask).softmax(-1).to(query)
        on_prompt, on_reply = weights.split([score.shape[-1] for score in scores], dim=-1)
        output = self._times_prompt(on_prompt, prompt_values) + on_reply @ reply_values
        return output.flatten(1, 2)[None]

    def _times_prompt(self, by_row: Tensor, by_group: Tensor) -> Tensor:
        """Multiply each row by its group's matrix, reading that matrix once for the group."""
        _, heads, queries, width = by_row.shape
        seated = by_row.new_zeros(len(by_group), heads, self._seats, queries, width)
        seated[self._group, :, self._seat] = by_row
        product = (seated.flatten(2, 3) @ by_group).unflatten(2, (self._seats, queries))
        return product[self._group, :, self._seat]

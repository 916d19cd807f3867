"""Recording the experts that a mixture chooses for each row of a decoder, for routing replay."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.experts import ExpertLayer, count_experts, expert_layers
from rollbook_core.types import Experts


class ExpertLog:
    """`rows` has each row's experts in pieces: those of its prefill, and then one for each step."""

    def __init__(self, lm: CausalLM, layers: list[ExpertLayer]) -> None:
        self._layers, self._depth = layers, lm.config.num_hidden_layers
        self._dtype = np.min_scalar_type(count_experts(lm.config) - 1)
        self._buffers: dict[int | None, Tensor] = {}
        self.rows: list[list[Experts]] = []

    @classmethod
    def of(cls, lm: CausalLM) -> Self | None:
        """Return None for a model that has no experts, or does not hand them their choice."""
        layers = expert_layers(lm.model) if count_experts(lm.config) else []
        # Transformers sets this on the experts that have its common signature.
        is_common = all(hasattr(_unwrapped(each.experts), "has_gate") for each in layers)
        return cls(lm, layers) if layers and is_common else None

    def run(
        self, forward: Callable[[], Tensor], graph_rows: int | None = None
    ) -> tuple[Tensor, Experts]:
        """Return the result of one pass of the model, and the experts of each of its tokens.

        A replayed graph runs no hook, but repeats the hooks' writes. So all passes that have the
        same `graph_rows` write to one buffer, which never moves.
        """
        self._buffers.pop(None, None)
        with ExitStack() as hooks:
            for each in self._layers:
                write = partial(self._write, graph_rows, each.number)
                hooks.enter_context(each.experts.register_forward_pre_hook(write))
            states = forward()
        return states, np.sort(self._buffers[graph_rows].cpu().numpy()).astype(self._dtype)

    def advance(self, parents: list[int], latest: Experts) -> None:
        """New row i is old row `parents[i]`, followed by `latest[i]`."""
        last_child = {parent: row for row, parent in enumerate(parents)}
        rows = [
            self.rows[parent] if last_child[parent] == row else self.rows[parent].copy()
            for row, parent in enumerate(parents)
        ]
        for row, pieces in enumerate(rows):
            pieces.append(latest[row : row + 1])
        self.rows = rows

    def _write(
        self, key: int | None, number: int, _experts: nn.Module, inputs: tuple[Tensor, ...]
    ) -> None:
        chosen = inputs[1]
        if key not in self._buffers:
            shape = len(chosen), self._depth, chosen.shape[1]
            self._buffers[key] = chosen.new_zeros(shape, dtype=torch.int16)
        self._buffers[key][:, number] = chosen


def _unwrapped(module: nn.Module) -> nn.Module:
    """Return the module beneath any adapters."""
    beneath = getattr(module, "base_layer", None)
    return module if beneath is None else _unwrapped(beneath)

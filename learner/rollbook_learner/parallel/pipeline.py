"""Pipeline parallelism: each stage has some layers, and micro-batches follow each other through.

PyTorch's schedules need every micro-batch padded to one shape. Every rank here knows each tree's
size, so the same order of work, one forward and one backward, needs no padding.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rollbook_learner.parallel.axis import Axis


class Absent(nn.Module):
    """Stands in for a module that another stage has."""

    def __init__(self, layer: nn.Module | None = None) -> None:
        super().__init__()
        self.attention_type = getattr(layer, "attention_type", None)  # some decoders ask

    def forward(self, states: Tensor, *_: Any, **__: Any) -> Tensor:
        return states


def keep_stage(model: Any, decoder: Any, pp: Axis, vision: list[str]) -> None:
    """Drop what other stages have. The first has the embeddings and vision, the last the head."""
    share = len(decoder.layers) // pp.size
    for number, layer in enumerate(decoder.layers):
        if number // share != pp.index:
            decoder.layers[number] = Absent(layer)
    if pp.index > 0:
        decoder.embed_tokens = Absent()
        for name in vision:
            model.set_submodule(name, Absent())
    if pp.index < pp.size - 1:
        decoder.norm, model.lm_head = Absent(), Absent()


def one_forward_one_backward(count: int, pp: Axis) -> Iterator[tuple[int, bool]]:
    """Yield a micro-batch's number, and whether its turn is to go forward."""
    ahead = pp.size - 1 - pp.index
    for number in range(count + ahead):
        if number < count:
            yield number, True
        if number >= ahead:
            yield number - ahead, False


class Link:
    """Tensors on their way to the next or the previous stage, and from the other one."""

    def __init__(self, line: Axis, direction: int) -> None:
        self._line, self._direction = line, direction
        self._sending: deque[Any] = deque()

    def send(self, value: Tensor) -> None:
        to, group = self._line.index + self._direction, self._line.group
        self._sending.append(dist.isend(value.detach().contiguous(), group=group, group_dst=to))
        # No stage falls further behind than this, so the wait is free and lets the memory go.
        self.flush(keep=self._line.size)

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        value = torch.empty(shape, dtype=dtype, device=device)
        dist.recv(value, group=self._line.group, group_src=self._line.index - self._direction)
        return value

    def flush(self, keep: int = 0) -> None:
        while len(self._sending) > keep:
            self._sending.popleft().wait()

"""Pipeline parallelism: each stage has some layers, and micro-batches follow each other through.

The stages follow the 1F1B schedule. A stage first runs as many forward passes as there are stages
after it, then alternates one forward with one backward, and ends with the backward passes that are
left. So it never keeps the activations of more micro-batches than there are stages. With three
stages and four micro-batches, the order of each stage's work is:

    stage 0   F0 F1 F2 B0 F3 B1 B2 B3
    stage 1   F0 F1 B0 F2 B1 F3 B2 B3
    stage 2   F0 B0 F1 B1 F2 B2 F3 B3

PyTorch's own schedules need every micro-batch padded to one shape. Here every rank knows the size
of each tree, and so what it will receive, and nothing is padded.
"""

from collections import deque
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollbook_learner.parallel.collectives import ParallelGroup


class MissingLayer(nn.Module):
    """Stands in for a module that another stage has."""

    def __init__(self, layer: nn.Module | None = None) -> None:
        super().__init__()
        self.attention_type = getattr(layer, "attention_type", None)  # some decoders ask

    def forward(self, states: Tensor, *_: object, **__: object) -> Tensor:
        return states


def keep_stage(
    model: PreTrainedModel, decoder: PreTrainedModel, pp: ParallelGroup, vision: list[str]
) -> None:
    """Drop what other stages have. The first has the embeddings and vision, the last the head."""
    layers_per_stage = len(decoder.layers) // pp.size
    for number, layer in enumerate(decoder.layers):
        if number // layers_per_stage != pp.index:
            decoder.layers[number] = MissingLayer(layer)
    if pp.index > 0:
        decoder.embed_tokens = MissingLayer()
        for name in vision:
            model.set_submodule(name, MissingLayer())
    if pp.index < pp.size - 1:
        decoder.norm, model.lm_head = MissingLayer(), MissingLayer()


def schedule_1f1b(count: int, pp: ParallelGroup) -> Iterator[tuple[int, bool]]:
    """Yield a micro-batch's number, and whether its turn is to go forward."""
    warmup = pp.size - 1 - pp.index
    for number in range(count + warmup):
        if number < count:
            yield number, True
        if number >= warmup:
            yield number - warmup, False


class StageLink:
    """Tensors on their way to the next or the previous stage, and from the other one."""

    def __init__(
        self, stages: ParallelGroup, direction: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._dtype, self._device = dtype, device
        self._stages, self._direction = stages, direction
        self._sending: deque[dist.Work] = deque()

    def send(self, value: Tensor) -> None:
        to, group = self._stages.index + self._direction, self._stages.process_group
        sending = dist.isend(value.detach().contiguous(), group=group, group_dst=to)
        assert sending is not None
        self._sending.append(sending)
        # No stage falls further behind than this, so the wait is free and lets the memory go.
        self.flush(keep=self._stages.size)

    def receive(self, shape: tuple[int, ...]) -> Tensor:
        value = torch.empty(shape, dtype=self._dtype, device=self._device)
        dist.recv(
            value, group=self._stages.process_group, group_src=self._stages.index - self._direction
        )
        return value

    def flush(self, keep: int = 0) -> None:
        while len(self._sending) > keep:
            self._sending.popleft().wait()

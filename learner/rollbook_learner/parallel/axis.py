"""A line of ranks, and collectives along it that autograd can see through."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Axis:
    index: int = 0
    size: int = 1
    group: Any = None

    @classmethod
    def of(cls, mesh: Any) -> Self:
        return cls(mesh.get_local_rank(), mesh.size(), mesh.get_group())

    def total(self, part: Tensor) -> Tensor:
        """Add up the ranks' parts, for a computation that every rank then repeats."""
        return _Total.apply(part, self.group) if self.size > 1 else part

    def shared(self, whole: Tensor) -> Tensor:
        """Mark a value that every rank has, and of whose gradient each will compute a part."""
        return _Shared.apply(whole, self.group) if self.size > 1 else whole

    def joined(self, part: Tensor, dim: int) -> Tensor:
        """Put the ranks' equal parts side by side, as `total` would add them."""
        return _Joined.apply(part, self, dim) if self.size > 1 else part

    def exchange(
        self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Deal rows out to the ranks, in these numbers or equally, and return those dealt here."""
        return _Exchange.apply(rows, self.group, sent, received) if self.size > 1 else rows

    def reduce(self, value: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """In place, and without a gradient."""
        if self.size > 1:
            dist.all_reduce(value, operation, self.group)
        return value


def _added_up(value: Tensor, group: Any) -> Tensor:
    value = value.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(value, group=group)
    return value


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, group: Any) -> Tensor:
        return _added_up(part, group)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, group: Any) -> Tensor:
        context.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _added_up(grad, context.group), None


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, axis: Axis, dim: int) -> Tensor:
        context.axis, context.dim = axis, dim
        parts = [part.new_empty(part.shape) for _ in range(axis.size)]
        dist.all_gather(parts, part.contiguous(), axis.group)
        return torch.cat(parts, dim)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.chunk(context.axis.size, context.dim)[context.axis.index], None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, group: Any, sent: Any, received: Any) -> Tensor:
        context.undo = group, received, sent
        dealt = rows.new_empty((len(rows) if received is None else sum(received), *rows.shape[1:]))
        dist.all_to_all_single(dealt, rows.contiguous(), received, sent, group)
        return dealt

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(grad, *context.undo), None, None, None

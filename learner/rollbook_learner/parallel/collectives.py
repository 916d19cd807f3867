"""A group of ranks, and collectives within it that autograd can see through.

Work that is split over a group begins with `all_reduce_grad`, and ends with `all_reduce` or
`all_gather`. Outside those, every rank repeats the same computation and has the whole gradient. In
a group of one rank they all do nothing, so callers need not check.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class ParallelGroup:
    index: int = 0  # this rank's, within the group
    size: int = 1
    process_group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, mesh: DeviceMesh) -> Self:
        return cls(mesh.get_local_rank(), mesh.size(), mesh.get_group())

    def all_reduce(self, part: Tensor) -> Tensor:
        """Add up the ranks' parts, for a computation that every rank then repeats."""
        return _AllReduce.apply(part, self.process_group) if self.size > 1 else part

    def all_reduce_grad(self, whole: Tensor) -> Tensor:
        """Mark a value that every rank has, and of whose gradient each will compute a part."""
        return _AllReduceGrad.apply(whole, self.process_group) if self.size > 1 else whole

    def all_gather(self, part: Tensor, dim: int) -> Tensor:
        """Concatenate the ranks' equal parts, for a computation that every rank then repeats."""
        return _AllGather.apply(part, self, dim) if self.size > 1 else part

    def all_to_all(
        self,
        rows: Tensor,
        send_counts: list[int] | None = None,
        receive_counts: list[int] | None = None,
    ) -> Tensor:
        """Send rows to the ranks, in these counts or equally, and return those that arrive."""
        if self.size == 1:
            return rows
        return _AllToAll.apply(rows, self.process_group, send_counts, receive_counts)

    def all_reduce_in_place(self, value: Tensor) -> Tensor:
        """Add up a value that needs no gradient."""
        if self.size > 1:
            dist.all_reduce(value, group=self.process_group)
        return value


def _summed(value: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    value = value.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(value, group=group)
    return value


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        return _summed(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _AllReduceGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: ParallelGroup, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        parts = [part.new_empty(part.shape) for _ in range(group.size)]
        dist.all_gather(parts, part.contiguous(), group.process_group)
        return torch.cat(parts, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.chunk(ctx.group.size, ctx.dim)[ctx.group.index], None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        group: dist.ProcessGroup | None,
        send_counts: list[int] | None,
        receive_counts: list[int] | None,
    ) -> Tensor:
        ctx.undo = group, receive_counts, send_counts
        count = len(rows) if receive_counts is None else sum(receive_counts)
        arrived = rows.new_empty((count, *rows.shape[1:]))
        dist.all_to_all_single(arrived, rows.contiguous(), receive_counts, send_counts, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.undo), None, None, None

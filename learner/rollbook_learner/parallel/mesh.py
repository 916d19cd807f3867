"""Where this process is among the learner's ranks, and the messages that they pass.

`ParallelDims` lays the ranks out as a grid with one dimension for each kind of parallelism, and
gives this rank its group along each. `Ranks` is the same interface for a single process.
"""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rollbook_core.models.causal_lm import pick_device
from rollbook_learner.parallel.collectives import ParallelGroup
from rollbook_learner.parallel.rendezvous import Rendezvous

if TYPE_CHECKING:
    from rollbook_learner.parallel.settings import LayoutSettings

T = TypeVar("T")
Thread = Literal["main", "versions", "checkpoints"]  # each passes its messages in its own order
# Ranks wait as long as sampling or an upload takes. It is the driver that notices a lost one.
_NO_TIMEOUT = timedelta(days=30)
_START_TIMEOUT = timedelta(minutes=30)


def init_process_group(rendezvous: Rendezvous, world_size: int) -> None:
    store = _store(rendezvous, world_size)
    store.set_timeout(_START_TIMEOUT)
    backend = "cpu:gloo,cuda:nccl" if pick_device().type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rendezvous.rank, world_size=world_size, timeout=_START_TIMEOUT
    )


def _store(rendezvous: Rendezvous, world_size: int) -> dist.Store:
    if isinstance(rendezvous.place, Path):
        return dist.FileStore(str(rendezvous.place), world_size)
    return dist.TCPStore(
        *rendezvous.place,
        world_size,
        is_master=rendezvous.rank == 0,
        timeout=_START_TIMEOUT,
        # Given no socket, the store would listen on every interface.
        master_listen_fd=rendezvous.listener.detach() if rendezvous.listener else None,
        use_libuv=False,
    )


class Ranks:
    """One process, which has nobody to talk to."""

    index, size = 0, 1
    pp = tp = cp = ep = ParallelGroup()
    replica = ParallelGroup()  # the ranks that run different micro-batches
    stage = ParallelGroup()  # those that hold the same layers

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    def broadcast_object(self, value: T) -> T:
        """Return the leader's value."""
        return value

    def receive_object(self) -> Any:
        """On any other rank, return what the leader broadcasts next."""
        return self.broadcast_object(None)

    def all_gather_object(self, value: T, thread: Thread = "main") -> list[T]:
        return [value]

    def collect(self, value: T) -> list[T]:
        """Return a value for each replica, from a rank that has seen its log-probs."""
        reports = self.pp.index == self.pp.size - 1 and self.tp.index == self.cp.index == 0
        gathered = self.all_gather_object([value] if reports else [])
        return [each for found in gathered for each in found]


class ParallelDims(Ranks):
    """Ranks in the order pp, dp, cp, ep, tp: those that talk the most are neighbours."""

    def __init__(self, layout: "LayoutSettings") -> None:
        self.index, self.size = dist.get_rank(), dist.get_world_size()
        pp, dp, cp = layout.pp_size, layout.dp_size, layout.cp_size
        ep, tp = layout.ep_size, layout.tp_size
        self.dense_mesh = _mesh(pp=pp, shard=dp * cp * ep, tp=tp)
        self.expert_mesh = _mesh(pp=pp, expert_shard=dp * cp, experts=ep * tp)
        grid = torch.arange(self.size).view(pp, dp, cp, ep, tp)
        self.pp = ParallelGroup.of(self.dense_mesh["pp"])
        self.tp = ParallelGroup.of(self.dense_mesh["tp"])
        self.experts = ParallelGroup.of(self.expert_mesh["experts"])
        self.cp, self.ep = self._group_along(grid, 2), self._group_along(grid, 3)
        _, in_dp, _, in_ep, _ = (grid == self.index).nonzero()[0].tolist()
        self.replica = ParallelGroup(in_dp * ep + in_ep, dp * ep)
        self.stage = ParallelGroup(self.index % (self.size // pp), self.size // pp)
        # NCCL runs a group's sends and receives in turn, so each direction has its own.
        self.downstream, self.upstream = self._group_along(grid, 0), self._group_along(grid, 0)
        if pp > 1:
            self._open_links()
        # The first and the last stage, which both hold tied embeddings.
        self.end_stages = self._group_along(grid[sorted({0, pp - 1})], 0)
        self._object_groups = {thread: _group_for_objects() for thread in get_args(Thread)}

    def broadcast_object(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._object_groups["main"])
        return box[0]

    def all_gather_object(self, value: T, thread: Thread = "main") -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, self._object_groups[thread])
        return values

    def _open_links(self) -> None:
        """NCCL connects a pair at its first message, which blocks both, so not in mid-step."""
        for stages, direction in ((self.downstream, 1), (self.upstream, -1)):
            token = torch.zeros(1, device=pick_device())
            if 0 <= stages.index - direction < stages.size:
                dist.recv(token, group=stages.process_group, group_src=stages.index - direction)
            if 0 <= stages.index + direction < stages.size:
                dist.send(token, group=stages.process_group, group_dst=stages.index + direction)

    def _group_along(self, grid: torch.Tensor, dim: int) -> ParallelGroup:
        """Every rank must call this, even one that is not in the grid."""
        groups = grid.movedim(dim, -1).flatten(0, -2).tolist()
        if len(groups[0]) == 1:
            return ParallelGroup()
        process_group, _ = dist.new_subgroups_by_enumeration(groups)
        for members in groups:
            if self.index in members:
                assert isinstance(process_group, dist.ProcessGroup)
                return ParallelGroup(members.index(self.index), len(members), process_group)
        return ParallelGroup()


def init_distributed(rendezvous: Rendezvous, layout: "LayoutSettings") -> ParallelDims:
    init_process_group(rendezvous, layout.world_size)
    return ParallelDims(layout)


def _group_for_objects() -> dist.ProcessGroup:
    group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
    assert isinstance(group, dist.ProcessGroup)
    return group


def _mesh(**sizes: int) -> DeviceMesh:
    return init_device_mesh(pick_device().type, (*sizes.values(),), mesh_dim_names=(*sizes,))

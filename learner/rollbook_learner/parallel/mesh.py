"""Where this process is among the learner's ranks, and the messages that they pass."""

from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from rollbook_core.models.causal_lm import pick_device
from rollbook_learner.parallel.axis import Axis
from rollbook_learner.parallel.rendezvous import Rendezvous
from rollbook_learner.parallel.settings import LayoutSettings

T = TypeVar("T")
# Ranks wait as long as sampling or an upload takes. It is the driver that notices a lost one.
_NO_TIMEOUT = timedelta(days=30)
_STARTING = timedelta(minutes=30)


def meet(rendezvous: Rendezvous, world_size: int) -> None:
    # Given no socket, the store would listen on every interface.
    descriptor = rendezvous.listener.detach() if rendezvous.listener else None
    store = dist.TCPStore(
        rendezvous.host,
        rendezvous.port,
        world_size,
        is_master=rendezvous.rank == 0,
        timeout=_STARTING,
        master_listen_fd=descriptor,
        use_libuv=False,
    )
    backend = "cpu:gloo,cuda:nccl" if pick_device().type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rendezvous.rank, world_size=world_size, timeout=_STARTING
    )


class Ranks:
    """One process, which has nobody to talk to."""

    index, size = 0, 1
    pp = tp = cp = ep = Axis()
    replica = Axis()  # the ranks that run different micro-batches
    stage = Axis()  # those that hold the same layers

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    def broadcast_object(self, value: T) -> T:
        """Return the leader's value."""
        return value

    def receive_object(self) -> Any:
        """On any other rank, return what the leader broadcasts next."""
        return self.broadcast_object(None)

    def all_gather_object(self, value: T, *, in_background: bool = False) -> list[T]:
        return [value]

    def collect(self, value: T) -> list[T]:
        """Return a value for each replica, from a rank that has seen its log-probs."""
        reports = self.pp.index == self.pp.size - 1 and self.tp.index == self.cp.index == 0
        return [each for found in self.all_gather_object([value] * reports) for each in found]


class ParallelDims(Ranks):
    """Ranks in the order pp, dp, cp, ep, tp: those that talk the most are neighbours."""

    def __init__(self, layout: LayoutSettings) -> None:
        self.index, self.size = dist.get_rank(), dist.get_world_size()
        pp, dp, cp = layout.pp_size, layout.dp_size, layout.cp_size
        ep, tp = layout.ep_size, layout.tp_size
        self.dense_mesh = _mesh(pp=pp, shard=dp * cp * ep, tp=tp)
        self.expert_mesh = _mesh(pp=pp, expert_shard=dp * cp, experts=ep * tp)
        places = torch.arange(self.size).view(pp, dp, cp, ep, tp)
        self.pp, self.tp = Axis.of(self.dense_mesh["pp"]), Axis.of(self.dense_mesh["tp"])
        self.experts = Axis.of(self.expert_mesh["experts"])
        self.cp, self.ep = self._axis(places, 2), self._axis(places, 3)
        _, in_dp, _, in_ep, _ = (places == self.index).nonzero()[0].tolist()
        self.replica = Axis(in_dp * ep + in_ep, dp * ep)
        self.stage = Axis(self.index % (self.size // pp), self.size // pp)
        # NCCL runs a group's sends and receives in turn, so each direction has its own.
        self.onward, self.back = self._axis(places, 0), self._axis(places, 0)
        if pp > 1:
            self._open_links()
        self.ends = self._axis(places[sorted({0, pp - 1})], 0)
        self._talk: Any = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
        self._background: Any = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)

    def broadcast_object(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._talk)
        return box[0]

    def all_gather_object(self, value: T, *, in_background: bool = False) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, self._background if in_background else self._talk)
        return values

    def _open_links(self) -> None:
        """NCCL connects a pair at its first message, which blocks both, so not in mid-step."""
        for line, direction in ((self.onward, 1), (self.back, -1)):
            token = torch.zeros(1, device=pick_device())
            if 0 <= line.index - direction < line.size:
                dist.recv(token, group=line.group, group_src=line.index - direction)
            if 0 <= line.index + direction < line.size:
                dist.send(token, group=line.group, group_dst=line.index + direction)

    def _axis(self, places: torch.Tensor, dim: int) -> Axis:
        lines = places.movedim(dim, -1).flatten(0, -2).tolist()
        line = next((line for line in lines if self.index in line), None)
        group = dist.new_subgroups_by_enumeration(lines)[0] if len(lines[0]) > 1 else None
        return Axis(line.index(self.index), len(line), group) if line else Axis()


def init_distributed(rendezvous: Rendezvous, layout: LayoutSettings) -> ParallelDims:
    meet(rendezvous, layout.world_size)
    return ParallelDims(layout)


def _mesh(**sizes: int) -> Any:
    return init_device_mesh(pick_device().type, (*sizes.values(),), mesh_dim_names=(*sizes,))

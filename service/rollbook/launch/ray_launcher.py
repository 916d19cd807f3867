"""Starting workers as Ray actors, and learning how they fare."""

import os
import socket
import time
from contextlib import AbstractContextManager
from ipaddress import ip_address
from typing import TYPE_CHECKING

from rollbook.launch.actor import Placement, WorkerActor, new_core_board
from rollbook.launch.hardware import gpus_by_role
from rollbook.launch.launcher import Cluster, CrashError, Outcome
from rollbook.launch.plan import Plan
from rollbook.launch.ray_cluster import ray_cluster
from rollbook_learner.parallel.rendezvous import Place, new_meeting_file
from rollbook_storage.runs.workers import Role

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle
    from ray.util.placement_group import PlacementGroup
    from ray.util.scheduling_strategies import SchedulingStrategyT

# Workers mostly wait, and those that compute share cores among themselves.
_CPUS_RESERVED = 0.01
_CORES_WITHOUT_A_GPU = 0.5  # beside workers that have GPUs, as a share of one GPU's cores


class RayActor(WorkerActor):
    def meeting_place(self) -> Place:
        """As rank 0, return where the learner's ranks are to meet."""
        from ray.util import get_node_ip_address

        if ip_address(host := get_node_ip_address()).is_loopback:  # so all nodes are this machine
            return new_meeting_file()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        return host, self._listener.getsockname()[1]

    def _cores(self) -> int:
        return max(1, min(_on_this_node("CPU"), super()._cores()))

    def _gpus(self) -> int:
        return _on_this_node("GPU")


class RayProcess:
    """An actor that runs one worker, or one rank of the learner."""

    def __init__(self, actor: "ActorHandle", running: "ObjectRef") -> None:
        self._actor, self.running = actor, running
        self.identity: tuple[str, int] | None = None  # host and process id, once it has answered
        self._ping()

    def has_ended(self) -> bool:
        return _is_ready(self.running)

    def outcome(self) -> Outcome:
        import ray

        try:
            return ray.get(self.running)
        except ray.exceptions.RayTaskError as error:
            return CrashError(f"it crashed with {error.cause!r}\n{error}")
        except ray.exceptions.RayError:
            return CrashError("its process died, perhaps for lack of memory")

    def silence(self) -> float:
        """Return for how many seconds it has not answered. One that Ray has yet to start: 0."""
        import ray

        if not _is_ready(self._pong):
            return time.monotonic() - self._pinged_at if self.identity else 0
        try:
            self.identity = ray.get(self._pong)
        except ray.exceptions.RayError:
            return 0  # its outcome will tell
        self._ping()
        return 0

    def kill(self) -> None:
        import ray

        ray.kill(self._actor)

    def _ping(self) -> None:
        self._pong, self._pinged_at = self._actor.ping.remote(), time.monotonic()


class RayLauncher:
    @staticmethod
    def connect() -> AbstractContextManager[Cluster]:
        return ray_cluster()

    def __init__(self, plan: Plan, roles: list[Role], cluster: Cluster) -> None:
        self._plan, self._cluster = plan, cluster
        self._gpus = gpus_by_role(plan.config, roles, cluster.gpus)
        self._board = new_core_board(cluster)
        self._processes: list[RayProcess] = []
        self._ranks = plan.config.learner.world_size
        self._slots = len(roles) + self._ranks
        self._group: PlacementGroup | None = None
        if "learner" in roles and plan.config.learner.is_distributed:
            self._group = self._reserve()

    def launch(self, role: Role, number: int) -> list[RayProcess]:
        """Return no process while the learner's ranks, which choose first, have no places."""
        if self._group is not None and not self._has_places():
            return []
        if role == "learner" and self._group is not None:
            started = self._launch_ranks()
        else:
            actor, placement = (
                self._actor(role, "SPREAD"),
                self._placement(role, self._ranks + number),
            )
            started = [RayProcess(actor, actor.run.remote(role, self._plan, placement))]
        self._processes += started
        return started

    def wait(self, seconds: float) -> None:
        import ray

        self._processes = [each for each in self._processes if not each.has_ended()]
        if self._processes:
            ray.wait([process.running for process in self._processes], timeout=seconds)
        else:
            time.sleep(seconds)

    def close(self) -> None:
        if self._group is not None:
            from ray.util import remove_placement_group

            remove_placement_group(self._group)

    def _reserve(self) -> "PlacementGroup":
        from ray.util import placement_group

        gpus = self._gpus["learner"]
        bundle = {"CPU": _CPUS_RESERVED} | ({"GPU": gpus} if gpus else {})
        # Ranks with GPUs are best together. On CPUs, only other nodes add memory and cores.
        return placement_group([bundle] * self._ranks, "PACK" if gpus else "SPREAD")

    def _has_places(self) -> bool:
        from ray.util import placement_group_table

        return bool(placement_group_table(self._group)["state"] == "CREATED")

    def _launch_ranks(self) -> list[RayProcess]:
        from ray.util import placement_group_table
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        # By node, as neighbouring ranks talk the most.
        nodes = placement_group_table(self._group)["bundles_to_node_id"]
        places = [
            PlacementGroupSchedulingStrategy(self._group, n) for n in sorted(nodes, key=nodes.get)
        ]
        actors = [self._actor("learner", place) for place in places]
        meeting, plan = actors[0].meeting_place.remote(), self._plan
        placements = [self._placement("learner", n) for n in range(self._ranks)]
        return [
            RayProcess(actor, actor.run.remote("learner", plan, placements[n], n, meeting))
            for n, actor in enumerate(actors)
        ]

    def _actor(self, role: Role, where: "SchedulingStrategyT") -> "ActorHandle":
        import ray

        options = {"num_cpus": _CPUS_RESERVED, "num_gpus": self._gpus[role], "max_concurrency": 2}
        return ray.remote(RayActor).options(**options, scheduling_strategy=where).remote()

    def _placement(self, role: Role, slot: int) -> Placement:
        directory = None if self._cluster.ships_files else os.getcwd()
        environment, cores_of_gpus = dict(self._cluster.environment), 0.0
        if not self._gpus[role]:  # Ray would leave it all of the node's GPUs to see
            environment["CUDA_VISIBLE_DEVICES"] = ""
        if "OMP_NUM_THREADS" in os.environ:  # which the nodes of a running cluster have not seen
            environment["OMP_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"]
        elif self._cluster.gpus:
            # At most one GPU's, since a sampler on several starts a process on each.
            cores_of_gpus = min(self._gpus[role] or _CORES_WITHOUT_A_GPU, 1)
        return Placement(environment, directory, self._board, slot, self._slots, cores_of_gpus)


def _is_ready(reference: "ObjectRef") -> bool:
    import ray

    return bool(ray.wait([reference], timeout=0)[0])


def _on_this_node(resource: str) -> int:
    import ray

    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    return int(node["Resources"].get(resource, 0))

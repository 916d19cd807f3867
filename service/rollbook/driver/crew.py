"""A run's workers, as Ray actors."""

import importlib.util
import math
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rollbook.driver.actor import Placement, WorkerActor
from rollbook.driver.cluster import Cluster
from rollbook.driver.plan import Plan
from rollbook_core.errors import ConfigError, RollbookError, RunError
from rollbook_sampler.settings import VLLM_OPTIONS
from rollbook_storage.workers import Role

# Workers mostly wait, and those that compute share cores among themselves.
_CPUS_RESERVED = 0.01


class Crew:
    def __init__(self, plan: Plan, cluster: Cluster) -> None:
        import ray

        self.plan = fit_to_cluster(plan, cluster)
        self.ending: str | None = None  # why the learner finished, once it has
        self.error: RollbookError | None = None  # the first that any worker met
        self._actors: list[Any] = []
        self._running: dict[Any, Role] = {}
        gpus, roles = gpus_by_role(self.plan, cluster.gpus), self.plan.roles
        shares_cores = not cluster.gpus and "OMP_NUM_THREADS" not in os.environ
        board = f"rollbook-cores-{uuid.uuid4().hex}" if shares_cores else None
        ships_files = ray.get_runtime_context().runtime_env.get("working_dir")
        actor_class = ray.remote(WorkerActor)
        for seat, role in enumerate(roles):
            actor = actor_class.options(
                num_cpus=_CPUS_RESERVED, num_gpus=gpus[role], scheduling_strategy="SPREAD"
            ).remote()
            placement = Placement(
                cluster.environment,
                None if ships_files else os.getcwd(),
                board if role != "rewarder" else None,
                seat,
                len(roles),
            )
            self._actors.append(actor)
            self._running[actor.run.remote(role, self.plan, placement)] = role

    def has(self, role: Role) -> bool:
        return role in self._running.values()

    def watch(self, seconds: float) -> None:
        """Wait up to `seconds` for a worker to end, and note how it did."""
        import ray

        for reference in ray.wait(list(self._running), timeout=seconds)[0]:
            role = self._running.pop(reference)
            try:
                outcome = ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                outcome = RunError(
                    f"The {role} crashed. The same command resumes the run.\n{error}"
                )
            except ray.exceptions.RayError:
                outcome = RunError(
                    f"The {role}'s process died, perhaps for lack of memory. "
                    "The same command resumes the run."
                )
            if isinstance(outcome, RollbookError):
                self.error = self.error or outcome
            elif role == "learner":
                self.ending = outcome

    def wait_for_exit(self, seconds: float, live_roles: Callable[[], set[str]]) -> None:
        """Wait for the learner however long its checkpoint takes, and `seconds` for the others.

        A worker that has not joined the run has nothing to save.
        """
        deadline = time.monotonic() + seconds
        while working := live_roles() & set(self._running.values()):
            if "learner" not in working and time.monotonic() > deadline:
                return
            self.watch(0.2)
        if self._running:
            self.watch(0.5)  # for the outcome of one that has just left

    def dismiss(self) -> None:
        import ray

        for actor in self._actors:
            ray.kill(actor)


def fit_to_cluster(plan: Plan, cluster: Cluster) -> Plan:
    """Fill in the choices left to the hardware, and refuse what this cluster cannot run."""
    config = plan.config
    database_url = config.store.database_url or "sqlite"
    if cluster.nodes > 1 and (database_url.startswith("sqlite") or not config.store.blob_url):
        raise ConfigError(
            f"This Ray cluster has {cluster.nodes} nodes, which cannot share an embedded store. "
            "Set store.database_url to Postgres, and store.blob_url to a bucket or shared folder."
        )
    has_vllm = importlib.util.find_spec("vllm") is not None
    sampler = config.sampler.for_hardware(has_gpu=cluster.gpus > 0, has_vllm=has_vllm)
    if sampler.engine != "vllm" and (idle := sampler.changed(VLLM_OPTIONS)):
        lack = "vLLM is not installed" if cluster.gpus else "there is no GPU here"
        raise ConfigError(f"sampler.{idle[0]} is for vLLM, but {lack}.")
    return replace(plan, config=config.model_copy(update={"sampler": sampler}))


def gpus_by_role(plan: Plan, gpus: int) -> dict[Role, float]:
    """Give each model its own GPUs if there are enough, else an equal share of one."""
    width, roles = plan.config.sampler.inf_tp_size, plan.roles
    wanted = roles.count("sampler") * width + roles.count("learner")
    if gpus >= wanted:
        # A reward model takes a spare GPU, and otherwise runs on the CPU.
        has_model = any(reward.model for reward in plan.config.rewards)
        spare = gpus - wanted >= roles.count("rewarder")
        return {"sampler": width, "learner": 1, "rewarder": int(has_model and spare)}
    if width > 1:
        raise ConfigError(
            f"sampler.inf_tp_size = {width} needs {wanted} GPUs with these replicas and the "
            f"learner, but the cluster has {gpus}."
        )
    share = math.floor(100 / math.ceil(wanted / gpus)) / 100 if gpus else 0
    return {"sampler": share, "learner": share, "rewarder": 0}

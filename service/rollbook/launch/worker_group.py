"""A job's workers: starting each, and replacing those that crash or freeze.

Workers keep their state in the store, so a replacement only has to start. Each replica waits a
little longer after each failure, and gives up after `run.max_restarts` failures during which the
run got no further. An error that a new process would meet again ends the run at once.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from rollbook.launch.hardware import fit_to_cluster, gpu_sharing
from rollbook.launch.launcher import Cluster, CrashError, Launcher, Process
from rollbook.launch.plan import Plan
from rollbook_core.errors import (
    BadBlobError,
    LeaseLostError,
    RollbookError,
    RunError,
    UnreachableError,
    first_line,
)
from rollbook_storage.runs.recovery import WorkerRegistry
from rollbook_storage.runs.workers import Role

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0
_PLACING_SECONDS = 30
_WATCHDOG_SECONDS = 1.0
_RECOVERABLE = (CrashError, UnreachableError, BadBlobError, LeaseLostError)


@dataclass
class _Replica:
    """A sampler, rewarder or teacher, or all the learner's ranks, which stand or fall together."""

    role: Role
    processes: Sequence[Process] = field(default_factory=list)
    is_done: bool = False
    starts_at: float = 0.0
    warns_at: float = field(default_factory=lambda: time.monotonic() + _PLACING_SECONDS)
    failures: int = 0  # since the run last got further
    furthest_step: int = 0


class WorkerGroup:
    def __init__(
        self,
        plan: Plan,
        roles: list[Role],
        launcher: type[Launcher],
        cluster: Cluster,
        registry: WorkerRegistry,
        say: Callable[[str], None],
    ) -> None:
        plan = fit_to_cluster(plan, cluster, registry.run.row().identity.get("family"))
        weights = sum(teacher.weight_bytes for teacher in plan.teachers.values())
        self.plan = replace(plan, sharing=gpu_sharing(plan.config, roles, cluster.gpus, weights))
        self.ending: str | None = None  # why the learner finished, once it has
        self.error: RollbookError | None = None  # the first that no replacement would mend
        self._settings, self._registry, self._say = plan.config.run, registry, say
        self._launcher = launcher(self.plan, roles, cluster)
        self._replicas = [_Replica(role) for role in roles]
        self._replaces = True
        self._lost: list[tuple[_Replica, RollbookError, list[tuple[str, int]]]] = []
        self._start_missing()
        self._watchdog = _Watchdog(self._processes, self._settings.frozen_seconds)

    def has(self, role: Role) -> bool:
        """Whether work of this role is still being done, here or by another job."""
        here = any(replica.role == role and not replica.is_done for replica in self._replicas)
        return here or (role in self._settings.joined_roles and role in self.plan.roles)

    @property
    def is_done(self) -> bool:
        return all(replica.is_done for replica in self._replicas)

    def watch(self, seconds: float) -> None:
        """Wait up to `seconds` for a worker to end, and deal with whatever has happened."""
        self._launcher.wait(seconds)
        # All are ended before the store is written to, as any of them may hold its lock.
        for replica in self._replicas:
            if replica.processes and (error := self._inspect(replica)):
                self._lost.append((replica, error, self._kill(replica)))
        while self._lost:
            replica, error, ended = self._lost[0]
            try:
                self._replace(replica, error, ended)
            except UnreachableError:
                raise  # and the next call takes this loss up again
            except RollbookError as fatal:
                replica.is_done = True
                self.error = self.error or fatal
            del self._lost[0]
        self._start_missing()

    def wait_for_exit(self, seconds: float, live_roles: Callable[[], set[str]]) -> None:
        """Wait for the learner however long its checkpoint takes, and `seconds` for the others.

        A worker that has not joined the run has nothing to save.
        """
        self._replaces = False
        deadline = time.monotonic() + seconds
        while working := live_roles() & {each.role for each in self._replicas if each.processes}:
            if "learner" not in working and time.monotonic() > deadline:
                return
            self.watch(0.2)
        if any(replica.processes for replica in self._replicas):
            self.watch(0.5)  # for the outcome of one that has just left

    def shut_down(self) -> list[tuple[str, int]]:
        """End every process, and return the hosts and ids of those that were still at work."""
        self._watchdog.close()
        ended = [identity for replica in self._replicas for identity in self._kill(replica)]
        self._launcher.close()
        return ended

    def _processes(self) -> list[Process]:
        return [process for replica in self._replicas for process in replica.processes]

    def _start_missing(self) -> None:
        for number, replica in enumerate(self._replicas):
            if replica.is_done or not self._replaces or time.monotonic() < replica.starts_at:
                continue
            replica.processes = replica.processes or self._launcher.launch(replica.role, number)
            if replica.processes and all(process.identity for process in replica.processes):
                replica.warns_at = math.inf
            elif time.monotonic() > replica.warns_at:
                self._say(
                    f"Waiting for Ray to place the {replica.role}. `ray status` shows what is free."
                )
                replica.warns_at = time.monotonic() + 10 * _PLACING_SECONDS

    def _inspect(self, replica: _Replica) -> RollbookError | None:
        """Return what has gone wrong with a replica, if anything has."""
        outcomes = [process.outcome() for process in replica.processes if process.has_ended()]
        errors = [each for each in outcomes if isinstance(each, RollbookError)]
        frozen = [
            error for process in replica.processes if (error := self._watchdog.check(process))
        ]
        if not errors and len(outcomes) == len(replica.processes):
            self._kill(replica)
            replica.is_done = True
            if outcomes[0]:
                self.ending = str(outcomes[0])
            return None
        # One rank's own error, or its freezing, says more than the crashes that it causes.
        own_errors = [error for error in errors if not isinstance(error, CrashError)]
        causes = [*own_errors, *frozen, *errors]
        return causes[0] if causes else None

    def _replace(
        self, replica: _Replica, error: RollbookError, ended: list[tuple[str, int]]
    ) -> None:
        if not self._replaces or not isinstance(error, _RECOVERABLE):
            raise self._explained(replica, error)
        self._registry.deregister(ended, to_blame=isinstance(error, CrashError))
        if isinstance(error, BadBlobError):
            self._fall_back(error)
        if (step := self._registry.furthest_step()) > replica.furthest_step:
            replica.failures, replica.furthest_step = 0, step
        if replica.failures >= self._settings.max_restarts:
            raise self._explained(replica, error)
        self._registry.record_restart(replica.role, first_line(error))
        self._say(f"Replacing the {replica.role}: {first_line(error)}")
        pause = min(_FIRST_PAUSE_SECONDS * (2**replica.failures - 1), _LONGEST_PAUSE_SECONDS)
        replica.failures += 1
        replica.starts_at = time.monotonic() + pause
        replica.warns_at = replica.starts_at + _PLACING_SECONDS

    def _fall_back(self, error: BadBlobError) -> None:
        """Take the run back to before a bad blob. A learner in another job is fenced out."""
        if (version := self._registry.roll_back_before_blob(error)) is None:
            return
        self._say(f"Going back to the checkpoint of step {version.step}.")
        learner = next((replica for replica in self._replicas if replica.role == "learner"), None)
        if not self.plan.trains or (learner and learner.is_done):
            raise RunError(f"{error} `rollbook train` trains the lost steps again.")
        if learner:
            self._registry.deregister(self._kill(learner), to_blame=False)

    def _explained(self, replica: _Replica, error: RollbookError) -> RollbookError:
        if not isinstance(error, CrashError | UnreachableError):
            return error
        detail = ""
        if not self._replaces:
            detail = ", as the run was stopping"
        elif replica.failures:
            detail = f", after {replica.failures} restarts (run.max_restarts)"
        return RunError(
            f"The {replica.role} is lost{detail}. The same command resumes the run: {error}"
        )

    def _kill(self, replica: _Replica) -> list[tuple[str, int]]:
        processes, replica.processes = replica.processes, []
        for process in processes:
            process.kill()
        return [process.identity for process in processes if process.identity]


class _Watchdog:
    """Kills frozen processes.

    It has a thread, as the driver may be waiting for a lock that a frozen worker holds.
    """

    def __init__(self, watched: Callable[[], list[Process]], seconds: float) -> None:
        self._watched, self._seconds = watched, seconds
        self._killed: WeakKeyDictionary[Process, CrashError] = WeakKeyDictionary()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._check_all, name="watchdog", daemon=True)
        self._thread.start()

    def check(self, process: Process) -> CrashError | None:
        """Kill a process if it is frozen. Return why it was killed, now or earlier, if it was."""
        with self._lock:
            if process not in self._killed and (silence := process.silence()) > self._seconds:
                self._killed[process] = CrashError(f"it did not answer for {silence:.0f} s")
                process.kill()
            return self._killed.get(process)

    def close(self) -> None:
        """Call this before leaving Ray, which would start a new cluster at the next check."""
        self._closed.set()
        self._thread.join()

    def _check_all(self) -> None:
        while not self._closed.wait(_WATCHDOG_SECONDS):
            for process in self._watched():
                self.check(process)

"""A job's workers: keeping each at its post, and replacing those that are lost."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rollbook.launch.launcher import Cluster, CrashError, Launcher, Process
from rollbook.launch.plan import Plan
from rollbook.launch.watchdog import Watchdog
from rollbook.preflight.hardware import fit_to_cluster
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
_MENDED_BY_REPLACING = (CrashError, UnreachableError, BadBlobError, LeaseLostError)


@dataclass
class _Post:
    """One sampler, one rewarder, or all the learner's ranks, which stand or fall together."""

    role: Role
    processes: Sequence[Process] = field(default_factory=list)
    is_done: bool = False
    starts_at: float = 0.0
    complains_at: float = field(default_factory=lambda: time.monotonic() + _PLACING_SECONDS)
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
        self.plan = fit_to_cluster(plan, cluster)
        self.ending: str | None = None  # why the learner finished, once it has
        self.error: RollbookError | None = None  # the first that no replacement would mend
        self._settings, self._registry, self._say = plan.config.run, registry, say
        self._launcher = launcher(self.plan, roles, cluster)
        self._posts = [_Post(role) for role in roles]
        self._replaces = True
        self._losses: list[tuple[_Post, RollbookError, list[tuple[str, int]]]] = []
        self._fill_posts()
        self._watchdog = Watchdog(self._processes, self._settings.frozen_seconds)

    def has(self, role: Role) -> bool:
        """Whether work of this role is still being done, here or by another job."""
        here = any(post.role == role and not post.is_done for post in self._posts)
        return here or (role in self._settings.joined_roles and role in self.plan.roles)

    @property
    def is_done(self) -> bool:
        return all(post.is_done for post in self._posts)

    def watch(self, seconds: float) -> None:
        """Wait up to `seconds` for a worker to end, and deal with whatever has happened."""
        self._launcher.wait(seconds)
        # All are ended before the store is written to, as any of them may hold its lock.
        for post in self._posts:
            if post.processes and (error := self._inspect(post)):
                self._losses.append((post, error, self._vacate(post)))
        while self._losses:
            try:
                self._replace(*self._losses[0])
            except UnreachableError:
                raise  # and the next call takes this loss up again
            except RollbookError as error:
                self._losses[0][0].is_done, self.error = True, self.error or error
            del self._losses[0]
        self._fill_posts()

    def wait_for_exit(self, seconds: float, live_roles: Callable[[], set[str]]) -> None:
        """Wait for the learner however long its checkpoint takes, and `seconds` for the others.

        A worker that has not joined the run has nothing to save.
        """
        deadline, self._replaces = time.monotonic() + seconds, False
        while working := live_roles() & {post.role for post in self._posts if post.processes}:
            if "learner" not in working and time.monotonic() > deadline:
                return
            self.watch(0.2)
        if any(post.processes for post in self._posts):
            self.watch(0.5)  # for the outcome of one that has just left

    def dismiss(self) -> list[tuple[str, int]]:
        """End every process, and return the hosts and ids of those that were still at work."""
        self._watchdog.close()
        ended = [identity for post in self._posts for identity in self._vacate(post)]
        self._launcher.close()
        return ended

    def _processes(self) -> list[Process]:
        return [process for post in self._posts for process in post.processes]

    def _fill_posts(self) -> None:
        for number, post in enumerate(self._posts):
            if post.is_done or not self._replaces or time.monotonic() < post.starts_at:
                continue
            post.processes = post.processes or self._launcher.launch(post.role, number)
            if post.processes and all(process.identity for process in post.processes):
                post.complains_at = math.inf
            elif time.monotonic() > post.complains_at:
                self._say(
                    f"Waiting for Ray to place the {post.role}. `ray status` shows what is free."
                )
                post.complains_at = time.monotonic() + 10 * _PLACING_SECONDS

    def _inspect(self, post: _Post) -> RollbookError | None:
        """Return what has gone wrong at a post, if anything has."""
        outcomes = [process.outcome() for process in post.processes if process.has_ended()]
        errors = [each for each in outcomes if isinstance(each, RollbookError)]
        frozen = [error for process in post.processes if (error := self._watchdog.check(process))]
        if not errors and len(outcomes) == len(post.processes):
            self._vacate(post)
            post.is_done = True
            self.ending = str(outcomes[0]) if outcomes[0] else self.ending
            return None
        # One rank's own error, or its freezing, says more than the crashes that it causes.
        causes = [*frozen, *errors]
        return min(causes, key=lambda error: isinstance(error, CrashError), default=None)

    def _replace(self, post: _Post, error: RollbookError, ended: list[tuple[str, int]]) -> None:
        if not self._replaces or not isinstance(error, _MENDED_BY_REPLACING):
            raise self._explained(post, error)
        self._registry.deregister(ended, to_blame=isinstance(error, CrashError))
        if isinstance(error, BadBlobError):
            self._fall_back(error)
        if (step := self._registry.furthest_step()) > post.furthest_step:
            post.failures, post.furthest_step = 0, step
        if post.failures >= self._settings.max_restarts:
            raise self._explained(post, error)
        self._registry.record_restart(post.role, first_line(error))
        self._say(f"Replacing the {post.role}: {first_line(error)}")
        pause = min(_FIRST_PAUSE_SECONDS * (2**post.failures - 1), _LONGEST_PAUSE_SECONDS)
        post.failures, post.starts_at = post.failures + 1, time.monotonic() + pause
        post.complains_at = post.starts_at + _PLACING_SECONDS

    def _fall_back(self, error: BadBlobError) -> None:
        """Take the run back to before a bad blob. A learner in another job is fenced out."""
        if (version := self._registry.give_up_blob(error)) is None:
            return
        self._say(f"Going back to the checkpoint of step {version.step}.")
        learner = next((post for post in self._posts if post.role == "learner"), None)
        if not self.plan.trains or (learner and learner.is_done):
            raise RunError(f"{error} `rollbook train` trains the lost steps again.")
        if learner:
            self._registry.deregister(self._vacate(learner), to_blame=False)

    def _explained(self, post: _Post, error: RollbookError) -> RollbookError:
        if not isinstance(error, CrashError | UnreachableError):
            return error
        tries = f", after {post.failures} restarts (run.max_restarts)" * bool(post.failures)
        tries = tries if self._replaces else ", as the run was stopping"
        return RunError(
            f"The {post.role} is lost{tries}. The same command resumes the run: {error}"
        )

    def _vacate(self, post: _Post) -> list[tuple[str, int]]:
        processes, post.processes = post.processes, []
        for process in processes:
            process.kill()
        return [process.identity for process in processes if process.identity]

"""A job's workers: keeping each at its post, and replacing those that are lost."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from rollbook.driver.cluster import Cluster
from rollbook.driver.hardware import fit_to_cluster
from rollbook.driver.launcher import CrashError, Launcher, Process
from rollbook.driver.plan import Plan
from rollbook_core.errors import (
    BadBlobError,
    RollbookError,
    RunError,
    UnreachableError,
    first_line,
)
from rollbook_storage.roster import Roster
from rollbook_storage.workers import Role

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0


@dataclass
class _Post:
    """One sampler, one rewarder, or all the learner's ranks, which stand or fall together."""

    role: Role
    processes: list[Process] = field(default_factory=list)
    is_done: bool = False
    starts_at: float = 0.0
    failures: int = 0  # since the run last got further
    furthest_step: int = 0


class Crew:
    def __init__(
        self,
        plan: Plan,
        roles: list[Role],
        cluster: Cluster,
        roster: Roster,
        say: Callable[[str], None],
    ) -> None:
        self.plan = fit_to_cluster(plan, cluster)
        self.ending: str | None = None  # why the learner finished, once it has
        self.error: RollbookError | None = None  # the first that no replacement would mend
        self._settings, self._roster, self._say = plan.config.store, roster, say
        self._launcher = Launcher(self.plan, roles, cluster)
        self._posts = [_Post(role) for role in roles]
        self._replaces = True
        self._fill_posts()

    def has(self, role: Role) -> bool:
        """Whether work of this role is still being done, here or by another job."""
        here = any(post.role == role and not post.is_done for post in self._posts)
        return here or (role in self._settings.joined_roles and role in self.plan.roles)

    @property
    def is_done(self) -> bool:
        return all(post.is_done for post in self._posts)

    def watch(self, seconds: float) -> None:
        """Wait up to `seconds` for a worker to end, and deal with whatever has happened."""
        running = (each for post in self._posts for each in post.processes if not each.has_ended())
        self._launcher.wait(list(running), seconds)
        for post in self._posts:
            if post.processes:
                self._inspect(post)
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
        ended = [identity for post in self._posts for identity in self._vacate(post)]
        self._launcher.close()
        return ended

    def _fill_posts(self) -> None:
        for number, post in enumerate(self._posts):
            is_vacant = not post.processes and not post.is_done
            if is_vacant and self._replaces and time.monotonic() >= post.starts_at:
                post.processes = self._launcher.launch(post.role, number)

    def _inspect(self, post: _Post) -> None:
        silence = max(process.silence() for process in post.processes)
        outcomes = [process.outcome() for process in post.processes if process.has_ended()]
        errors = [each for each in outcomes if isinstance(each, RollbookError)]
        if errors:
            # One rank's own error says more than the crashes that it causes in the others.
            self._lose(post, min(errors, key=lambda error: isinstance(error, CrashError)))
        elif len(outcomes) == len(post.processes):
            self._vacate(post)
            post.is_done = True
            self.ending = str(outcomes[0]) if outcomes[0] else self.ending
        elif silence > self._settings.frozen_seconds:
            self._lose(post, CrashError(f"it did not answer for {silence:.0f} s"))

    def _lose(self, post: _Post, error: RollbookError) -> None:
        ended = self._vacate(post)
        if not self._replaces or not isinstance(
            error, CrashError | UnreachableError | BadBlobError
        ):
            self._give_up(post, self._explained(post, error))
            return
        self._roster.strike_off(ended, to_blame=isinstance(error, CrashError))
        if isinstance(error, BadBlobError) and not self._fall_back(post, error):
            return
        if (step := self._roster.furthest_step()) > post.furthest_step:
            post.failures, post.furthest_step = 0, step
        if post.failures >= self._settings.max_restarts:
            self._give_up(post, self._explained(post, error))
            return
        pause = min(_FIRST_PAUSE_SECONDS * (2**post.failures - 1), _LONGEST_PAUSE_SECONDS)
        post.failures, post.starts_at = post.failures + 1, time.monotonic() + pause
        self._say(f"Replacing the {post.role}: {first_line(error)}")
        self._roster.record_restart(post.role, first_line(error))

    def _fall_back(self, post: _Post, error: BadBlobError) -> bool:
        """Take the run back to before a bad blob. Return whether it can go on by itself."""
        before = self._roster.furthest_step()
        digest = self._roster.run.blobs.digest_in(error)
        if (version := self._roster.give_up_blob(digest) if digest else None) is None:
            self._give_up(post, error)
            return False
        if version.step == before:
            return True
        self._say(f"Going back to the checkpoint of step {version.step}.")
        learner = next((p for p in self._posts if p.role == "learner" and not p.is_done), None)
        if learner is None:
            self._give_up(post, RunError(f"{error} `rollbook train` trains the lost steps again."))
            return False
        self._roster.strike_off(self._vacate(learner), to_blame=False)
        return True

    def _explained(self, post: _Post, error: RollbookError) -> RollbookError:
        if not isinstance(error, CrashError):
            return error
        tries = f", after {post.failures} restarts (run.max_restarts)" * bool(post.failures)
        return RunError(
            f"The {post.role} is lost{tries}. The same command resumes the run: {error}"
        )

    def _give_up(self, post: _Post, error: RollbookError) -> None:
        post.is_done, self.error = True, self.error or error

    def _vacate(self, post: _Post) -> list[tuple[str, int]]:
        processes, post.processes = post.processes, []
        for process in processes:
            process.kill()
        return [process.identity for process in processes if process.identity]

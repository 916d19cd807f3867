"""The interface between a job and whatever starts its processes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from rollbook.launch.plan import Plan
from rollbook_core.errors import RollbookError
from rollbook_storage.runs.workers import Role

Outcome = str | RollbookError | None  # what a worker returned, or its error


class CrashError(RollbookError):
    """A worker was lost, in a way that another might not be."""


@dataclass(frozen=True)
class Cluster:
    nodes: int
    gpus: int
    environment: dict[str, str]  # to be set in each worker before it imports anything
    ships_files: bool = False  # whether each worker gets a copy of the working directory


class Process(Protocol):
    """It runs one worker, or one rank of the learner."""

    identity: tuple[str, int] | None  # host and process id, known after a call of `silence`

    def has_ended(self) -> bool: ...

    def outcome(self) -> Outcome:
        """Return what the ended worker returned, its error, or a CrashError."""

    def silence(self) -> float:
        """Return for how many seconds it has been frozen. One that has yet to start: 0."""

    def kill(self) -> None:
        """The watchdog's thread may call this too, and more than once."""


class Launcher(Protocol):
    @staticmethod
    def connect() -> AbstractContextManager[Cluster]:
        """Join or start the cluster that the workers will run on."""

    def __init__(self, plan: Plan, roles: list[Role], cluster: Cluster) -> None: ...

    def launch(self, role: Role, number: int) -> Sequence[Process]:
        """Start `roles[number]`: a process for each rank, or none if it must wait."""

    def wait(self, seconds: float) -> None:
        """Sleep, but no longer than until a process ends."""

    def close(self) -> None:
        """Give back what was reserved. The processes have been killed."""

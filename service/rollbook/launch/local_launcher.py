"""Starting workers as processes on this machine's CPU, without Ray.

They are forked from fork_server.py, so they start quickly and share the memory of their libraries.
"""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_uint32
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType

import psutil

from rollbook.launch import fork_server
from rollbook.launch.actor import Placement, WorkerActor, new_core_board
from rollbook.launch.environment import NO_TELEMETRY
from rollbook.launch.launcher import Cluster, CrashError, Outcome
from rollbook.launch.plan import Plan
from rollbook_learner.parallel.rendezvous import new_meeting_file
from rollbook_storage.runs.workers import Role

_BEAT_SECONDS = 0.2
_LONGEST_LOOK_SECONDS = 2.0  # a longer gap is the driver's own, as after Ctrl-Z


class LocalProcess:
    def __init__(self, work: Callable[[], Outcome], *, lingers: bool) -> None:
        context = multiprocessing.get_context("forkserver")
        self.pipe, theirs = context.Pipe()
        self._beats = context.RawValue(c_uint32)
        self._process = context.Process(target=_serve, args=(theirs, work, self._beats, lingers))
        with _main_module_hidden():
            self._process.start()
        theirs.close()
        assert self._process.pid is not None
        self.identity: tuple[str, int] | None = socket.gethostname(), self._process.pid
        self._killing = threading.Lock()
        self._beats_seen, self._looked, self._silence = 0, time.monotonic(), 0.0
        self._outcomes: list[Outcome] = []

    def has_ended(self) -> bool:
        return bool(self._outcomes) or self.pipe.poll()

    def outcome(self) -> Outcome:
        if not self._outcomes:
            try:
                self._outcomes.append(self.pipe.recv())
            except EOFError:
                self._outcomes.append(CrashError("its process died, perhaps for lack of memory"))
        return self._outcomes[0]

    def silence(self) -> float:
        before, self._looked = self._looked, time.monotonic()
        if self._beats.value != self._beats_seen or self._outcomes:
            self._beats_seen, self._silence = self._beats.value, 0.0
        else:
            self._silence += min(self._looked - before, _LONGEST_LOOK_SECONDS)
        return self._silence

    def kill(self) -> None:
        with self._killing:  # only one thread may reap it
            self._process.kill()
            self._process.join()


class LocalLauncher:
    @staticmethod
    @contextmanager
    def connect() -> Iterator[Cluster]:
        fork_server.start()
        environment = dict(os.environ) | NO_TELEMETRY | {"CUDA_VISIBLE_DEVICES": ""}
        yield Cluster(nodes=1, gpus=0, environment=environment)

    def __init__(self, plan: Plan, roles: list[Role], cluster: Cluster) -> None:
        self._plan, self._cluster, self._board = plan, cluster, new_core_board(cluster)
        self._ranks = plan.config.learner.world_size
        self._slots = self._ranks + len(roles)
        self._processes: list[LocalProcess] = []
        self._meetings: list[Path] = []

    def launch(self, role: Role, number: int) -> list[LocalProcess]:
        if role != "learner" or not self._plan.config.learner.is_distributed:
            return [self._start(role, self._ranks + number)]
        self._meetings.append(meeting := new_meeting_file())
        return [self._start(role, rank, rank, meeting) for rank in range(self._ranks)]

    def wait(self, seconds: float) -> None:
        self._processes = [each for each in self._processes if not each.has_ended()]
        wait([each.pipe for each in self._processes], min(seconds, 0.1))

    def close(self) -> None:
        for file in self._meetings:  # which ranks that were killed have left
            file.unlink(missing_ok=True)

    def new_actor(self) -> WorkerActor:
        return WorkerActor()

    def _start(
        self, role: Role, slot: int, rank: int = 0, meeting: Path | None = None
    ) -> LocalProcess:
        placement = Placement(
            self._cluster.environment, os.getcwd(), self._board, slot, self._slots
        )
        work = partial(self.new_actor().run, role, self._plan, placement, rank, meeting)
        self._processes.append(LocalProcess(work, lingers=meeting is not None))
        return self._processes[-1]


def _serve(pipe: Connection, work: Callable[[], Outcome], beats: c_uint32, lingers: bool) -> None:
    # A terminal or `timeout` signals the whole process group, and it is the driver that stops a
    # run. These are handled rather than ignored, as the worker's own children would inherit that.
    for number in (*fork_server.TERMINAL_SIGNALS, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, fork_server.TERMINAL_SIGNALS)
    # The fork server has the variables of its process's first run. `work` sets those of this one.
    for name in psutil.Process().environ():
        os.environ.pop(name, None)
    orphaned = threading.Thread(target=_beat_for_driver, args=(pipe, beats), daemon=True)
    orphaned.start()
    pipe.send(work())
    if lingers:  # until it is killed, so that the other ranks lose no connection
        orphaned.join()


def _beat_for_driver(pipe: Connection, beats: c_uint32) -> None:
    """Show that this process is not frozen, and end it once the driver is gone."""
    while not pipe.poll(_BEAT_SECONDS):  # the driver never writes, so its end has been closed
        beats.value += 1
    os._exit(1)


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Or multiprocessing would run the user's script again in each worker."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main

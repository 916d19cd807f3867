"""What runs inside each launched process: set the process up, then run one plain worker."""

import gc
import os
import socket
import sys
import tempfile
import traceback
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

from rollbook.launch.launcher import Cluster, CrashError, Outcome
from rollbook.launch.plan import Plan, Worker
from rollbook_core.errors import RollbookError
from rollbook_core.redaction import hidden_in_output, hide
from rollbook_learner.parallel.rendezvous import Place, Rendezvous
from rollbook_storage.runs.workers import Role
from rollbook_storage.store import Store

_MOST_THREADS = 16  # copying is bound by memory well before that


@dataclass(frozen=True)
class Placement:
    environment: dict[str, str]
    directory: str | None  # the driver's, so that relative paths mean the same
    board: str | None  # names the file through which workers on a CPU share its cores
    slot: int  # on that board
    slots: int
    cores_of_gpus: float = 0  # it may use as many cores as its node has for this many GPUs


def new_core_board(cluster: Cluster) -> str | None:
    """Name a board, unless there are GPUs or the user has set the number of threads."""
    shares_cores = not cluster.gpus and "OMP_NUM_THREADS" not in os.environ
    return f"rollbook-cores-{uuid.uuid4().hex}" if shares_cores else None


class WorkerActor:
    _listener: socket.socket | None = None

    def ping(self) -> tuple[str, int]:
        """Answered on a thread of its own, so that silence means a frozen process."""
        return socket.gethostname(), os.getpid()

    def run(
        self,
        role: Role,
        plan: Plan,
        placement: Placement,
        rank: int = 0,
        meeting: Place | None = None,
    ) -> Outcome:
        """Return what the worker returns, or its error."""
        os.environ.update(placement.environment)
        if placement.cores_of_gpus:
            _set_threads(int(placement.cores_of_gpus * self._cores() / max(self._gpus(), 1)))
        elif (threads := placement.environment.get("OMP_NUM_THREADS", "")).isdecimal():
            _set_threads(int(threads), most=int(threads))
        if placement.directory and Path(placement.directory).is_dir():
            os.chdir(placement.directory)
        board = None
        if placement.board and role != "rewarder":
            board = Path(tempfile.gettempdir(), placement.board)
        rendezvous = Rendezvous(meeting, rank, self._listener) if meeting else None
        if meeting:
            _choose_interface("127.0.0.1" if isinstance(meeting, Path) else meeting[0])
        plan.config.hide_secrets()
        try:
            with hidden_in_output(), Store(plan.config.store, plan.run_dir, retries=True) as store:
                store.database.end_at_failover()
                # Importing torch makes a million objects, which the collector need never visit.
                gc.disable()
                worker = self._build(role, plan, store, rendezvous)
                gc.freeze()
                gc.enable()
                if board:
                    from rollbook_core.cpu_sharing import share_cores

                    share_cores(board, placement.slot, placement.slots, self._cores())
                return worker.run()
        except RollbookError as error:
            return error.with_traceback(None)
        except Exception as error:  # noqa: BLE001 - the driver decides what a crash means
            # Returned and not raised, or Ray would show the unmasked traceback on its dashboard.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            summary = f"it crashed with {error!r} at {Path(frame.filename).name}:{frame.lineno}"
            return CrashError(hide(f"{summary}\n{traceback.format_exc()}"))
        finally:
            for file in (board, meeting):
                if isinstance(file, Path):
                    file.unlink(missing_ok=True)

    def _cores(self) -> int:
        physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
        if hasattr(os, "sched_getaffinity"):
            return min(physical, len(os.sched_getaffinity(0)))
        return physical

    def _gpus(self) -> int:
        return 0

    def _build(self, role: Role, plan: Plan, store: Store, rendezvous: Rendezvous | None) -> Worker:
        """A benchmark overrides this to time a worker from inside."""
        return plan.worker(role, store.run(plan.config.run.name), rendezvous)


def _set_threads(count: int, most: int = _MOST_THREADS) -> None:
    """Ray allows one thread for each CPU that an actor reserves, and so one to every worker.

    A worker on a GPU still copies, converts and resizes on the CPU, and a reward model runs there.
    """
    count = max(min(count, most), 1)
    os.environ["OMP_NUM_THREADS"] = str(count)
    if "torch" in sys.modules:  # which has read the variable already
        sys.modules["torch"].set_num_threads(count)


def _choose_interface(leader: str) -> None:
    """Left alone, gloo goes by the host's name, which often means loopback or the wrong network."""
    family = socket.AF_INET6 if ":" in leader else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((leader, 9))  # sends nothing, but picks the route
        own = probe.getsockname()[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if own in [each.address for each in addresses]:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)

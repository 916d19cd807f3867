"""What runs inside a Ray actor: set the process up, then run one plain worker."""

import gc
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from rollbook.driver.plan import Plan
from rollbook_core.errors import RollbookError
from rollbook_storage.store import Store
from rollbook_storage.workers import Role


@dataclass(frozen=True)
class Placement:
    environment: dict[str, str]
    directory: str | None  # the driver's, so that relative paths mean the same
    board: str | None  # names the file through which workers on a CPU share its cores
    seat: int
    seats: int


class WorkerActor:
    def run(self, role: Role, plan: Plan, placement: Placement) -> str | RollbookError | None:
        """Return what the worker returns, or the error that needs no traceback."""
        os.environ.update(placement.environment)
        if placement.directory and Path(placement.directory).is_dir():
            os.chdir(placement.directory)
        board = Path(tempfile.gettempdir(), placement.board) if placement.board else None
        try:
            with Store(plan.config.store, plan.run_dir) as store:
                # Importing torch makes a million objects, which the collector need never visit.
                gc.disable()
                worker = plan.worker(role, store.run(plan.config.run.name))
                gc.freeze()
                gc.enable()
                if board:
                    from rollbook_core.cores import share_cores

                    share_cores(board, placement.seat, placement.seats, _cores_of_this_node())
                return worker.run()
        except RollbookError as error:
            return type(error)(str(error))  # without its cause, which may not pickle
        finally:
            if board:
                board.unlink(missing_ok=True)


def _cores_of_this_node() -> int:
    import ray

    here = ray.get_runtime_context().get_node_id()
    allowed = next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == here)
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else allowed
    return max(1, int(min(allowed, usable, psutil.cpu_count(logical=False) or allowed)))

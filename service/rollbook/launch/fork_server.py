"""The process that imports torch once, and from which the local launcher forks each worker.

Its imports are most of a launch. So it starts first, while the driver is still checking its inputs,
and this module imports next to nothing.
"""

import atexit
import signal
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker

import psutil

from rollbook.launch.environment import (
    NO_TELEMETRY,
    allocator_settings,
    openmp_settings,
    with_variables,
)
from rollbook.launch.machine import launcher_name

PRELOADED = ["rollbook.launch.preloaded"]
TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGHUP)


def start_if_needed() -> None:
    if launcher_name() == "local":
        start()


def start() -> None:
    """Start it unless it runs. It inherits blocked signals, or Ctrl-C would end its imports."""
    forkserver.set_forkserver_preload(PRELOADED)
    resource_tracker.ensure_running()  # first, because starting that unblocks SIGINT
    children_before = psutil.Process().children()
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINAL_SIGNALS)
    speed = allocator_settings(keeps_memory=True) | openmp_settings()
    # Without the safe path, a user's `tokenizers.py` would be imported for the library.
    variables = NO_TELEMETRY | speed | {"PYTHONSAFEPATH": "1"}
    try:
        with with_variables(variables):
            forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
    for child in set(psutil.Process().children()).difference(children_before):
        atexit.register(_end, child)


def _end(server: psutil.Process) -> None:
    """After a refusal it would go on importing, and hold a pipe on the command's output open."""
    with suppress(psutil.Error):
        if "multiprocessing.forkserver" in " ".join(server.cmdline()) and not server.children():
            server.kill()

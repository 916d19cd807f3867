"""Running a crew until its work is done, it fails, or a signal asks it to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rollbook.display import Display
from rollbook.driver.cluster import ray_cluster
from rollbook.driver.crew import Crew
from rollbook.driver.plan import Plan
from rollbook_core.errors import RollbookError, StoreError, first_line
from rollbook_storage.lifecycle import Lifecycle

_TICK_SECONDS = 0.5
_EXIT_SECONDS = 30


class _StopRequestedError(Exception):
    pass


class Supervisor:
    def __init__(self, crew: Crew, display: Display, stop: threading.Event) -> None:
        self.crew, self._display, self._stop = crew, display, stop

    def wait_while(self, unfinished: Callable[[], bool]) -> None:
        while unfinished():
            self.crew.watch(_TICK_SECONDS)
            self._display.refresh()
            if self.crew.error:
                raise self.crew.error
            if self._stop.is_set():
                raise _StopRequestedError


def supervise(
    plan: Plan, lifecycle: Lifecycle, display: Display, work: Callable[[Supervisor], None]
) -> bool:
    """Start the workers, do `work`, and stop them. Return False if a signal cut it short.

    On a signal or an error, the run's status and reason say so.
    """
    lifecycle.set_status("running")
    try:
        with ray_cluster() as cluster, _stop_on_signal() as stop:
            crew = Crew(plan, cluster)
            try:
                display.announce(crew.plan, cluster)
                work(Supervisor(crew, display, stop))
            finally:
                _wind_down(crew, lifecycle, display, stop)
    except (_StopRequestedError, KeyboardInterrupt):
        lifecycle.set_status("stopped", "stopped by a signal")
        return False
    except Exception as error:
        with suppress(StoreError):
            reason = first_line(error)
            lifecycle.set_status(
                "failed", reason if isinstance(error, RollbookError) else repr(error)
            )
        raise
    return True


def _wind_down(crew: Crew, lifecycle: Lifecycle, display: Display, stop: threading.Event) -> None:
    try:
        lifecycle.set_status("stopping")
        if stop.is_set():
            display.say("Stopping after a checkpoint. Press Ctrl-C again to stop at once.")
        crew.wait_for_exit(_EXIT_SECONDS, lifecycle.live_roles)
    finally:
        crew.dismiss()
    display.refresh()
    if stop.is_set() and crew.error:
        raise crew.error


@contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    stop = threading.Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
    if on_main_thread and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""Running a worker group until its work is done, it fails, or it is asked to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from rollbook.driver.callbacks import current_caller
from rollbook.launch.plan import Plan
from rollbook.launch.registry import chosen_launcher
from rollbook.launch.worker_group import WorkerGroup
from rollbook.output.progress import Display
from rollbook_core.errors import RollbookError, StoreError, UnreachableError, first_line
from rollbook_storage.retry import retry
from rollbook_storage.runs.lifecycle import Lifecycle
from rollbook_storage.runs.recovery import WorkerRegistry

_TICK_SECONDS = 0.5
_EXIT_SECONDS = 30
_BY_SIGNAL = "stopped by a signal"


class _StopRequestedError(Exception):
    pass


class Supervisor:
    def __init__(
        self, workers: WorkerGroup, lifecycle: Lifecycle, display: Display, stop: threading.Event
    ) -> None:
        self.workers = workers
        self._lifecycle, self._display, self._stop = lifecycle, display, stop
        self._caller = current_caller()

    def wait_while(self, unfinished: Callable[[], bool]) -> None:
        while self._goes_on(unfinished):
            with suppress(UnreachableError):  # the next transaction waits for the database
                self.workers.watch(_TICK_SECONDS)
                self._display.refresh()
                self._caller.report_news(self._lifecycle.run)

    def _goes_on(self, unfinished: Callable[[], bool]) -> bool:
        if self.workers.error:
            raise self.workers.error
        if self._stop.is_set():
            raise _StopRequestedError(_BY_SIGNAL)
        try:
            if reason := self._lifecycle.stop_reason():
                raise _StopRequestedError(reason)
            if not unfinished():
                return False
        except UnreachableError:
            return True
        if self._caller.stop_reason:
            raise _StopRequestedError(self._caller.stop_reason)
        return True


def supervise(
    plan: Plan, lifecycle: Lifecycle, display: Display, work: Callable[[Supervisor], None]
) -> bool:
    """Start the workers, do `work`, and stop them. Return False if it was asked to stop.

    On a signal or an error, the run's status and reason say so.
    """
    launcher, caller = chosen_launcher(), current_caller()
    caller.start_at_present(lifecycle.run)
    lifecycle.set_status("running")
    lifecycle.run.store.start_retrying()
    roles = [role for role in plan.roles if role not in plan.config.run.joined_roles]
    try:
        with launcher.connect() as cluster, stop_on_signal() as stop:
            registry, warn = WorkerRegistry(lifecycle.run), partial(display.say, style="yellow")
            workers = WorkerGroup(plan, roles, launcher, cluster, registry, warn)
            try:
                display.describe_workers(workers.plan, cluster)
                work(Supervisor(workers, lifecycle, display, stop))
            finally:
                _wind_down(workers, lifecycle, display, stop)
    except (_StopRequestedError, KeyboardInterrupt) as request:
        caller.was_signalled |= isinstance(request, KeyboardInterrupt)
        lifecycle.set_status("stopped", str(request) or _BY_SIGNAL)
        return False
    except Exception as error:
        lifecycle.run.store.database.retry_seconds = 0
        with suppress(StoreError):
            reason = first_line(error) if isinstance(error, RollbookError) else repr(error)
            lifecycle.set_status("failed", reason)
        raise
    return True


def _wind_down(
    workers: WorkerGroup, lifecycle: Lifecycle, display: Display, stop: threading.Event
) -> None:
    def let_workers_finish() -> None:
        lifecycle.stop_reason()  # a driver that was replaced has nobody to wait for
        lifecycle.set_status("stopping")
        workers.wait_for_exit(_EXIT_SECONDS, lifecycle.live_roles)

    try:
        if stop.is_set():
            display.say("Stopping after a checkpoint. Press Ctrl-C again to stop at once.")
        retry(let_workers_finish, workers.plan.config.store.patience_seconds)
    finally:
        ended = workers.shut_down()
    WorkerRegistry(lifecycle.run).deregister(ended, to_blame=False)
    display.refresh()
    current_caller().report_news(lifecycle.run)
    if stop.is_set() and workers.error:
        raise workers.error


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second one raises KeyboardInterrupt."""
    stop, caller = threading.Event(), current_caller()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        caller.was_signalled = True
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

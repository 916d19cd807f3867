"""Killing workers that have frozen, whatever the supervisor is doing."""

import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary

from rollbook.launch.launcher import CrashError, Process

_PATROL_SECONDS = 1.0


class Watchdog:
    """It has a thread, as the supervisor may be waiting for a lock that a frozen worker holds."""

    def __init__(self, watched: Callable[[], list[Process]], seconds: float) -> None:
        self._watched, self._seconds = watched, seconds
        self._killed: WeakKeyDictionary[Process, CrashError] = WeakKeyDictionary()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._patrol, name="watchdog", daemon=True)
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

    def _patrol(self) -> None:
        while not self._closed.wait(_PATROL_SECONDS):
            for process in self._watched():
                self.check(process)

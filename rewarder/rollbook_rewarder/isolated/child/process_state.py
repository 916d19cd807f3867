"""Putting back what one call did to its process, so that it cannot change the next one's score.

A function that runs a model's code, or is cut off halfway, may leave the standard streams closed or
redirected, an alarm set, or the working directory in a folder that it has deleted.
"""

import os
import selectors
import signal
import sys
import threading
import traceback
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING

from rollbook_rewarder.isolated.child.main import duplicate_high

if TYPE_CHECKING:
    import asyncio

_STREAMS = {"stdin": "r", "stdout": "w", "stderr": "w"}


class ProcessState:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self._folder = os.getcwd()
        self._descriptors = [duplicate_high(number) for number in range(len(_STREAMS))]
        self._streams = {name: getattr(sys, name) for name in _STREAMS}
        self.was_disturbed = False  # by an async call, while others could run

    def new_loop(self) -> "asyncio.AbstractEventLoop":
        """Return a loop that notices when one call could get the streams or folder of another."""
        import asyncio

        state = self

        class Selector(selectors.DefaultSelector):
            def select(
                self, timeout: float | None = None
            ) -> list[tuple[selectors.SelectorKey, int]]:
                if not state._is_unchanged():
                    state.was_disturbed = True
                return super().select(timeout)

        class Sys(ModuleType):  # a thread may redirect a stream and put it back between two turns
            def __setattr__(self, name: str, value: object) -> None:
                if name in _STREAMS and threading.current_thread() is not threading.main_thread():
                    state.was_disturbed = True
                super().__setattr__(name, value)

        sys.__class__ = Sys
        asyncio.set_event_loop(loop := asyncio.SelectorEventLoop(Selector()))
        return loop

    def _is_unchanged(self) -> bool:
        try:
            return (
                all(getattr(sys, name, None) is stream for name, stream in self._streams.items())
                and all(map(os.path.sameopenfile, range(len(_STREAMS)), self._descriptors))
                and os.getcwd() == self._folder
            )
        except OSError:
            return False

    def restore(self) -> None:
        """Undo everything. No call may be running."""
        self.was_disturbed = False
        signal.alarm(0)
        self.flush()
        for number, saved in enumerate(self._descriptors):
            os.dup2(saved, number)
        for name, stream in self._streams.items():
            setattr(sys, name, stream)
        self.reopen_streams()
        with suppress(OSError):
            os.chdir(self._folder)

    def reopen_streams(self) -> None:
        """Replace the streams that were closed, as `exit()` closes the standard input."""
        for number, (name, mode) in enumerate(_STREAMS.items()):
            if not _is_open(self._streams[name]):
                os.dup2(self._descriptors[number], number)
                self._streams[name] = open(  # noqa: SIM115 - it lasts as long as the process
                    number, mode, buffering=1, errors="backslashreplace", closefd=False
                )
                setattr(sys, f"__{name}__", self._streams[name])
            if not _is_open(getattr(sys, name, None)):
                setattr(sys, name, self._streams[name])

    def flush(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()


def runs_leftover_code() -> bool:
    """Whether a thread is still in code that was given to `exec`, as one that timed out is.

    It cannot be stopped, and would print into the output that a later call captures.
    """
    for thread, newest in sys._current_frames().items():
        if thread == threading.get_ident():
            continue
        for frame, _ in traceback.walk_stack(newest):
            file = frame.f_code.co_filename
            if not file.startswith("<frozen") and not os.path.exists(file):
                return True
    return False


def _is_open(stream: object) -> bool:
    try:
        return stream is not None and not getattr(stream, "closed", False)
    except ValueError:  # its buffer was detached
        return False

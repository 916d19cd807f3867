"""Putting back what one call did to its process, so that it cannot change the next one's score.

A function that runs a model's code, or is cut off halfway, may leave the standard streams closed or
redirected, an alarm set, or the working directory in a folder that it has deleted.
"""

import os
import signal
import sys
from contextlib import suppress

from rollbook_rewarder.isolated.child import out_of_the_way

_STREAMS = {"stdin": "r", "stdout": "w", "stderr": "w"}


class Surroundings:
    def __init__(self) -> None:
        self.pid, self._folder = os.getpid(), os.getcwd()
        self._descriptors = [out_of_the_way(number) for number in range(len(_STREAMS))]
        self._streams = {name: getattr(sys, name) for name in _STREAMS}

    def restore(self) -> None:
        """Undo everything. No call may be running."""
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


def _is_open(stream: object) -> bool:
    try:
        return stream is not None and not getattr(stream, "closed", False)
    except ValueError:  # its buffer was detached
        return False

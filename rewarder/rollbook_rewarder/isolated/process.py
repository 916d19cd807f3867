"""One child process, which takes all that it started with it when it or its parent ends."""

import asyncio
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from rollbook_core.redaction import known_secrets

# The guard leads the child's process group, and kills the group when our end of its pipe closes.
# The child could not do that itself: stuck in C code, it runs no thread and no signal handler.
_GUARD = ["/bin/sh", "-c", "read _; kill -s KILL 0"]
_STDERR = 2


class CallError(Exception):
    """A call gave no result."""


class ProcessLostError(CallError):
    """The process died, or was killed at the deadline."""


class Process:
    def __init__(self) -> None:
        self.loaded: set[int] = set()
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-Pum", f"{__package__}.child", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # a function's prints must not mix with a command's output
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        with suppress(ConnectionError):  # the first call reports its death
            self._socket.sendall(pickle.dumps(known_secrets()))

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    async def ask(self, message: Any, seconds: float) -> Any:
        ticket = secrets.token_bytes(8)  # the reply begins with it, so no other is taken for it
        try:
            data = pickle.dumps((ticket, message))
        except (pickle.PicklingError, TypeError, RecursionError) as error:
            raise CallError(f"its arguments cannot be sent to a process: {error}") from None
        self._streams = self._streams or await asyncio.open_connection(sock=self._socket)
        reader, writer = self._streams
        try:
            async with asyncio.timeout(seconds):
                writer.write(data)
                if await reader.readexactly(len(ticket)) != ticket:
                    self.kill()
                    raise ProcessLostError("it wrote to the descriptor that scores come back on")
                size = int.from_bytes(await reader.readexactly(8))
                result, cause, is_spent = pickle.loads(await reader.readexactly(size))
        except TimeoutError:
            self.kill()
            raise ProcessLostError(f"no result in {seconds:g} s; its process was killed") from None
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):  # let it end by itself, to learn why it did
                self._child.wait(1)
            self.kill()
            code = self._child.returncode
            how = f"exit code {code}" if code >= 0 else signal.strsignal(-code)
            raise ProcessLostError(f"its process died ({how})") from None
        if is_spent:
            self.kill()
        if cause is not None:
            raise CallError(cause)
        return result

    def kill(self) -> None:
        if self._guard.returncode is not None:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._child.kill()  # in case it left the group
        self._child.wait()
        self._guard.communicate()
        if self._streams:
            self._streams[1].transport.abort()
        else:
            self._socket.close()

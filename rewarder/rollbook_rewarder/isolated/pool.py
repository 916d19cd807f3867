"""Child processes that start on demand and share a queue of calls.

Waiting calls to one handler go to a process as a batch. If the batch fails as a whole, each of its
calls is tried again alone, so that one bad completion costs no other its score.

No child outlives the rewarder, even if that is killed. Each child is in the process group of a
small watchdog, which kills the group when our end of its pipe closes. The child could not do that
itself: stuck in C code, it runs no thread and no signal handler.
"""

import asyncio
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from rollbook_core.redaction import known_secrets
from rollbook_rewarder.isolated.protocol import (
    CANNOT_OVERLAP,
    FILES_CHANGED,
    SIZE_BYTES,
    TICKET_BYTES,
    Batch,
    Load,
    Reply,
    Result,
)
from rollbook_rewarder.isolated.signature import FunctionInfo

_LOAD_SECONDS = 1800
_WATCHDOG = ["/bin/sh", "-c", "read _; kill -s KILL 0"]
_STDERR = 2


class CallError(Exception):
    """A call gave no result."""


class ProcessLostError(CallError):
    """The process died, or was killed at the deadline."""


@dataclass(eq=False)
class HandlerSpec:
    """How each process is to make a handler, and how calls are sent to it."""

    module: str  # in `child`
    arguments: dict[str, object]
    timeout: float
    batch_size: int = 1
    info: FunctionInfo | None = None  # as the first process to load it reported


@dataclass(eq=False)
class _Call:
    handler: HandlerSpec
    arguments: object
    result: asyncio.Future[list[Result]]
    alone: bool = False


class ProcessPool:
    def __init__(self, size: int) -> None:
        self._size = size
        self._waiting: deque[_Call] = deque()
        self._idle: list[_ChildProcess] = []
        self._runners: set[asyncio.Task[None]] = set()

    async def load(self, handler: HandlerSpec) -> None:
        """Load a handler in one process, and fill in its `info`."""
        process = self._take_process()
        try:
            await process.load(handler)
        finally:
            self._idle.append(process)

    def call(self, handler: HandlerSpec, arguments: object) -> asyncio.Future[list[Result]]:
        """Queue a call. Its future raises CallError if it gives no result."""
        call = _Call(handler, arguments, asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        self._runners = {runner for runner in self._runners if not runner.done()}
        if len(self._runners) < self._size:
            self._runners.add(asyncio.create_task(self._drain()))
        return call.result

    async def close(self) -> None:
        for runner in self._runners:
            runner.cancel()
        await asyncio.gather(*self._runners, return_exceptions=True)
        while self._idle:
            self._idle.pop().kill()

    async def _drain(self) -> None:
        while self._waiting:
            if not (batch := self._take_batch()):
                continue
            try:
                results = await self._run(batch)
            except (CallError, OSError) as error:
                if str(error) == CANNOT_OVERLAP:
                    batch[0].handler.batch_size = 1
                if len(batch) > 1:
                    self._waiting.extendleft(replace(call, alone=True) for call in batch)
                elif not batch[0].result.done():
                    batch[0].result.set_exception(CallError(str(error)))
                continue
            for call, result in zip(batch, results, strict=True):
                if not call.result.done():
                    call.result.set_result(result)

    def _take_batch(self) -> list[_Call]:
        first = self._waiting.popleft()
        handler, others = first.handler, []
        if not first.alone:
            alike = (call for call in self._waiting if call.handler is handler and not call.alone)
            others = list(islice(alike, handler.batch_size - 1))
        for call in others:
            self._waiting.remove(call)
        return [call for call in (first, *others) if not call.result.cancelled()]

    async def _run(self, batch: list[_Call]) -> Sequence[list[Result]]:
        process = self._take_process()
        try:
            return await process.run(batch[0].handler, [call.arguments for call in batch])
        finally:
            self._idle.append(process)

    def _take_process(self) -> "_ChildProcess":
        while self._idle:
            if (process := self._idle.pop()).is_alive:
                return process
            process.kill()
        return _ChildProcess()


class _ChildProcess:
    def __init__(self) -> None:
        self._loaded: set[int] = set()
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._watchdog = subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0)
        self._socket, child_end = socket.socketpair()
        with child_end:
            self._child = subprocess.Popen(
                [sys.executable, "-Pum", f"{__package__}.child.main", str(child_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # a function's prints must not mix with a command's output
                pass_fds=[child_end.fileno()],
                process_group=self._watchdog.pid,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        with suppress(ConnectionError):  # the first call reports its death
            self._socket.sendall(pickle.dumps(known_secrets()))

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    async def load(self, handler: HandlerSpec) -> None:
        """Load a handler, once. That has a deadline of its own, apart from calls."""
        if id(handler) in self._loaded:
            return
        message = Load(id(handler), handler.module, handler.arguments)
        try:
            reply = await self._ask(message, _LOAD_SECONDS)
        except ProcessLostError as error:
            raise CallError(f"while loading: {error}") from None
        if handler.info not in (None, reply.info):
            raise CallError(FILES_CHANGED)
        handler.info = reply.info
        self._loaded.add(id(handler))

    async def run(self, handler: HandlerSpec, calls: list[object]) -> Sequence[list[Result]]:
        await self.load(handler)
        reply = await self._ask(Batch(id(handler), calls), handler.timeout)
        return reply.results

    def kill(self) -> None:
        """End the child and all that it started."""
        if self._watchdog.returncode is not None:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._child.kill()  # in case it left the group
        self._child.wait()
        self._watchdog.communicate()
        if self._streams:
            _, writer = self._streams
            writer.transport.abort()
        else:
            self._socket.close()

    async def _ask(self, message: Load | Batch, seconds: float) -> Reply:
        ticket = secrets.token_bytes(TICKET_BYTES)
        try:
            data = pickle.dumps((ticket, message))
        except (pickle.PicklingError, TypeError, RecursionError) as error:
            raise CallError(f"its arguments cannot be sent to a process: {error}") from None
        self._streams = self._streams or await asyncio.open_connection(sock=self._socket)
        reader, writer = self._streams
        try:
            async with asyncio.timeout(seconds):
                writer.write(data)
                if await reader.readexactly(TICKET_BYTES) != ticket:
                    self.kill()
                    raise ProcessLostError("it wrote to the descriptor that scores come back on")
                size = int.from_bytes(await reader.readexactly(SIZE_BYTES))
                reply: Reply = pickle.loads(await reader.readexactly(size))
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
        if reply.needs_restart:
            self.kill()
        if reply.error is not None:
            raise CallError(reply.error)
        return reply

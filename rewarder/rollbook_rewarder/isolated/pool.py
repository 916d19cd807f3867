"""Child processes that start on demand and share a queue of calls."""

import asyncio
from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rollbook_rewarder.isolated.child import EDITED, NOT_TOGETHER
from rollbook_rewarder.isolated.process import CallError, Process, ProcessLostError

_LOAD_SECONDS = 1800


@dataclass(eq=False)
class Target:
    """A module's `Handler`: made with `arguments`, it has `facts` and maps calls to results."""

    module: str
    arguments: dict[str, Any]
    timeout: float
    width: int = 1  # calls that a process takes together
    facts: Any = None  # as the first process to load it gave them


@dataclass(eq=False)
class _Call:
    target: Target
    arguments: Any
    result: asyncio.Future[Any]
    alone: bool = False


class Pool:
    def __init__(self, size: int) -> None:
        self._size = size
        self._waiting: deque[_Call] = deque()
        self._idle: list[Process] = []
        self._runners: set[asyncio.Task[None]] = set()

    async def load(self, target: Target) -> None:
        """Fill in the target's facts. Loading has its own deadline, apart from calls."""
        process = self._take_process()
        try:
            await _load(process, target)
        finally:
            self._idle.append(process)

    def call(self, target: Target, arguments: Any) -> asyncio.Future[Any]:
        """Queue a call. Its future raises CallError if it gives no result."""
        call = _Call(target, arguments, asyncio.get_running_loop().create_future())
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
                if str(error) == NOT_TOGETHER:
                    batch[0].target.width = 1
                if len(batch) > 1:  # one of them may be to blame, so each gets its own try
                    self._waiting.extendleft(
                        _Call(c.target, c.arguments, c.result, True) for c in batch
                    )
                elif not batch[0].result.done():
                    batch[0].result.set_exception(CallError(str(error)))
                continue
            for call, result in zip(batch, results, strict=True):
                if not call.result.done():
                    call.result.set_result(result)

    def _take_batch(self) -> list[_Call]:
        first = self._waiting.popleft()
        alike = (call for call in self._waiting if call.target is first.target and not call.alone)
        others = [] if first.alone else list(islice(alike, first.target.width - 1))
        for call in others:
            self._waiting.remove(call)
        return [call for call in (first, *others) if not call.result.cancelled()]

    async def _run(self, batch: list[_Call]) -> Any:
        target, process = batch[0].target, self._take_process()
        try:
            await _load(process, target)
            message = id(target), None, [call.arguments for call in batch]
            return await process.ask(message, target.timeout)
        finally:
            self._idle.append(process)

    def _take_process(self) -> Process:
        while self._idle:
            if (process := self._idle.pop()).alive:
                return process
            process.kill()
        return Process()


async def _load(process: Process, target: Target) -> None:
    if id(target) in process.loaded:
        return
    try:
        facts = await process.ask((id(target), target.module, target.arguments), _LOAD_SECONDS)
    except ProcessLostError as error:
        raise CallError(f"while loading: {error}") from None
    if target.facts not in (None, facts):
        raise CallError(EDITED)
    target.facts = facts
    process.loaded.add(id(target))

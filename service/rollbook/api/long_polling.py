"""Requests that wait for a sampler. One thread watches each run, however many requests wait."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass
from typing import TypeVar, cast

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from rollbook.api.bodies import MAX_WAITING_REQUESTS
from rollbook_core.errors import QueueFullError, StoreError
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.db.notifications import ChangeListener
from rollbook_storage.queues.external import ExchangeKey, agent_side
from rollbook_storage.store import Run, Store

T = TypeVar("T")
# A waiter also polls for itself this often, which is how it learns of an episode's or a run's end.
_POLL_SECONDS = 2.0
_DRAFT_SECONDS = 0.05  # drafts are written without a notification


@dataclass(eq=False)
class _Waiter:
    key: ExchangeKey | None  # None: it waits for any episode
    has_drafts: bool
    loop: asyncio.AbstractEventLoop
    woken: asyncio.Event
    draft: JsonObject | None = None  # the watcher sets it, and takes it away once there is a reply


class LongPolls:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By run, for as long as it is watched.
        self._waiters: dict[tuple[Store, int], list[_Waiter]] = {}

    async def wait_for(
        self, poll: Callable[[], T | None], run: Run, request: Request, seconds: float
    ) -> T | None:
        """Return what `poll` finds; None if the time runs out or the caller leaves."""
        async with aclosing(self.follow(poll, run, request, seconds)) as found:
            return cast(T | None, await anext(found, None))

    async def follow(
        self,
        poll: Callable[[], T | None],
        run: Run,
        request: Request,
        seconds: float,
        key: ExchangeKey | None = None,
        has_drafts: bool = False,
    ) -> AsyncGenerator[T | JsonObject]:
        """Likewise, but first yield each draft of an exchange's reply, which restarts the time."""
        deadline, next_poll, shown = time.monotonic() + seconds, 0.0, None
        waiter = _Waiter(key, has_drafts, asyncio.get_running_loop(), asyncio.Event())
        self._enter(run, waiter)
        try:
            while not await request.is_disconnected():
                waiter.woken.clear()
                if (draft := waiter.draft) and draft != shown:
                    deadline, shown = time.monotonic() + seconds, draft
                    yield draft
                if not draft or time.monotonic() >= next_poll:
                    if (found := await run_in_threadpool(poll)) is not None:
                        yield found
                        return
                    next_poll = time.monotonic() + _POLL_SECONDS
                if (left := deadline - time.monotonic()) <= 0:
                    return
                with suppress(TimeoutError):
                    await asyncio.wait_for(waiter.woken.wait(), min(left, _POLL_SECONDS))
        finally:
            with self._lock:
                self._waiters[_key(run)].remove(waiter)

    def _enter(self, run: Run, waiter: _Waiter) -> None:
        with self._lock:
            if sum(map(len, self._waiters.values())) >= MAX_WAITING_REQUESTS:
                raise QueueFullError(f"{MAX_WAITING_REQUESTS} requests are waiting already.")
            if _key(run) not in self._waiters:
                self._waiters[_key(run)] = []
                threading.Thread(target=self._watch, args=(run,), daemon=True).start()
            self._waiters[_key(run)].append(waiter)

    def _watch(self, run: Run) -> None:
        while True:
            try:
                with closing(ChangeListener(run.store.database, run.id)) as changes:
                    while self._has_waiters(run):
                        is_streaming = self._wake_ready(run)
                        changes.wait(_DRAFT_SECONDS if is_streaming else _POLL_SECONDS)
                    return
            except StoreError:  # each waiter meets it too, and says so
                if not self._has_waiters(run):
                    return
                time.sleep(_POLL_SECONDS)

    def _has_waiters(self, run: Run) -> bool:
        """Whether anyone waits. If not, the next to come starts a new watcher."""
        with self._lock:
            if not self._waiters[_key(run)]:
                del self._waiters[_key(run)]
            return _key(run) in self._waiters

    def _wake_ready(self, run: Run) -> bool:
        """Return whether any waiter wants drafts."""
        with self._lock:
            waiters = list(self._waiters[_key(run)])
        news = agent_side.poll(run, [each.key for each in waiters if each.key])
        ready = [each for each in waiters if each.key is None][: news.offered]
        for waiter in waiters:
            draft = news.drafts.get(waiter.key) if waiter.key and waiter.has_drafts else None
            if waiter.key in news.answered or draft != waiter.draft:
                waiter.draft = draft
                ready.append(waiter)
        for waiter in ready:
            with suppress(RuntimeError):  # its loop has closed
                waiter.loop.call_soon_threadsafe(waiter.woken.set)
        return any(waiter.has_drafts for waiter in waiters)


def long_polls(request: Request) -> LongPolls:
    polls: LongPolls = request.app.state.long_polls
    return polls


def _key(run: Run) -> tuple[Store, int]:
    """Runs in different folders have the same id."""
    return run.store, run.id

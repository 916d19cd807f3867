"""Calling users' functions, sync or async, without blocking the event loop."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

_Outcome = tuple[object, BaseException | None]
_own: contextvars.ContextVar["_Thread | None"] = contextvars.ContextVar("thread", default=None)


class _Thread:
    """A daemon thread that is abandoned if a call is stuck in it.

    A thread pool would not do: stuck tools would use up its threads, and block Python's exit.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None

    async def call(self, work: Callable[[], object]) -> _Outcome:
        outcome: Future[_Outcome] = Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result((work(), None))
            except BaseException as error:  # noqa: BLE001 - raised again on the loop
                outcome.set_result((None, error))

        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_serve, args=[self._jobs], name="tool", daemon=True).start()
        jobs = self._jobs
        jobs.put(partial(contextvars.copy_context().run, run))
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            if not outcome.done() and jobs is self._jobs:  # it is stuck, so the next gets another
                self.end()

    def end(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()


async def call_off_the_loop(function: Callable[[], object]) -> object:
    if inspect.iscoroutinefunction(function):
        return await function()
    value, error = await _on_a_thread(function)
    if error is not None:
        raise error
    return await value if inspect.isawaitable(value) else value


@contextmanager
def one_thread() -> Iterator[None]:
    """Make this task's calls on one thread, for objects such as SQLite's that are bound to one."""
    token = _own.set(thread := _Thread())
    try:
        yield
    finally:
        _own.reset(token)
        thread.end()


async def _on_a_thread(work: Callable[[], object]) -> _Outcome:
    if thread := _own.get():
        return await thread.call(work)
    with one_thread():
        return await _on_a_thread(work)

"""Calling users' functions, sync or async, without blocking the event loop."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


async def call_off_the_loop(function: Callable[[], Any]) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function()
    value, error = await _on_a_thread(function)
    if error is not None:
        raise error
    return await value if inspect.isawaitable(value) else value


async def _on_a_thread(work: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    """A pool's threads are joined at exit and are few, so a stuck tool would block both."""
    outcome: Future[tuple[Any, BaseException | None]] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result((work(), None))
        except BaseException as error:  # noqa: BLE001 - raised again on the loop
            outcome.set_result((None, error))

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[run], name="tool", daemon=True).start()
    return await asyncio.wrap_future(outcome)

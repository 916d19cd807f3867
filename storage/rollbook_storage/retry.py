"""Retrying a call while its database or bucket is unreachable."""

import time
from collections.abc import Callable
from typing import TypeVar

from rollbook_core.errors import StoreError, UnreachableError

T = TypeVar("T")
_LONGEST_PAUSE_SECONDS = 2.0


def retry(attempt: Callable[[], T], seconds: float) -> T:
    """Repeat a call that is safe to repeat for up to `seconds`. With 0 it is made only once."""
    deadline, pause = time.monotonic() + seconds, 0.05
    while True:
        try:
            return attempt()
        except UnreachableError as error:
            if not seconds:
                raise
            if time.monotonic() > deadline:
                raise StoreError(
                    f"{error} It has been away for store.patience_seconds = {seconds:g}. "
                    "Once it is back, the same command resumes the run."
                ) from None
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        time.sleep(pause)

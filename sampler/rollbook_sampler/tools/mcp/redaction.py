"""Keeping secrets out of the logs of the libraries that carry them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rollbook_core.redaction import hide

_LIBRARY_LOGGERS = ("httpx2", "mcp.client.stdio", "mcp.client.streamable_http", "mcp.client.sse")


@contextmanager
def hidden_in_library_logs() -> Iterator[None]:
    def clean(record: logging.LogRecord) -> bool:
        record.msg, record.args = hide(record.getMessage()), ()
        record.exc_info = None  # it quotes what the server sent, cut where no search would find it
        return True

    loggers = [logging.getLogger(name) for name in _LIBRARY_LOGGERS]
    for logger in loggers:
        logger.addFilter(clean)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(clean)

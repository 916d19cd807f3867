"""Setting up the libraries that carry tool calls: the HTTP client, and logs free of secrets."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from urllib.parse import urlsplit

import httpx2

from rollbook_core.net.chat_api.addresses import is_loopback
from rollbook_core.redaction import hide

_LIBRARY_LOGGERS = ("httpx2", "mcp.client.stdio", "mcp.client.streamable_http", "mcp.client.sse")


def new_client(url: str, headers: dict[str, str]) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        headers=headers,
        timeout=None,  # each caller has a deadline for the whole exchange
        # A call holds its connection until it is answered, so a cap would queue the rollouts.
        # Idle ones expire before a server's usual 5 s, so that none is closed under a request.
        limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
        trust_env=not is_loopback(urlsplit(url).hostname),
        verify=_certificates(),
    )


@cache
def _certificates() -> ssl.SSLContext:
    """Loading these blocks the event loop, and there may be a client for every rollout."""
    return httpx2.create_ssl_context()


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

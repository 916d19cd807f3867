"""The HTTP client for tool servers."""

import ssl
from functools import cache
from urllib.parse import urlsplit

import httpx2

from rollbook_core.net.chat_api.addresses import is_loopback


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

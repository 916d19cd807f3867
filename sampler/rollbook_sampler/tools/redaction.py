"""Keeping secrets out of errors, results and the logs of the libraries that carry them."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

_SHORTEST_SECRET = 6  # a dummy such as "x" or "none" is no secret, and hiding it garbles results
_LIBRARY_LOGGERS = ("httpx2", "mcp.client.stdio", "mcp.client.streamable_http", "mcp.client.sse")


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {
            spelling
            for secret in secrets
            if len(secret) >= _SHORTEST_SECRET
            for spelling in (secret, json.dumps(secret)[1:-1], quote(secret, safe=""))
        }
        self._spellings = sorted(spellings, key=len, reverse=True)

    def hide(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, "***")
        return text

    @contextmanager
    def over_library_logs(self) -> Iterator[None]:
        loggers = [logging.getLogger(name) for name in _LIBRARY_LOGGERS]
        for logger in loggers:
            logger.addFilter(self._clean)
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeFilter(self._clean)

    def _clean(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.hide(record.getMessage()), ()
        record.exc_info = None  # it quotes what the server sent, cut where no search would find it
        return True

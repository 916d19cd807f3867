"""What stands before every HTTP service: tokens, other sites' pages, and limits on bodies."""

import hmac
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollbook_core.errors import ConfigError
from rollbook_core.net.chat_api.addresses import is_loopback

MAX_NESTING = 64
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_SMALL_BODY_BYTES = 1 << 16
_READING = ("GET", "HEAD")


@dataclass(frozen=True)
class Tokens:
    """The write token may do everything. The read token may only GET."""

    write: SecretStr | None = None
    read: SecretStr | None = None

    def __bool__(self) -> bool:
        return bool(self.write or self.read)

    def check_fit_for(self, host: str) -> None:
        if not self and not is_loopback(host):
            raise ConfigError(
                f"Other machines can reach {host}, so callers need a token: set ROLLBOOK_API_TOKEN."
            )


class Guard:
    """Refuses strangers, web pages of other origins, and bodies too large or too deep."""

    def __init__(
        self,
        app: ASGIApp,
        tokens: Tokens,
        max_body_bytes: int,
        is_public: Callable[[str], bool],
        limits_nesting: bool = True,
    ) -> None:
        """`is_public` says which paths may be read without a token."""
        self._app, self._tokens, self._most = app, tokens, max_body_bytes
        self._is_public, self._limits_nesting = is_public, limits_nesting

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if refusal := self._stranger(headers) or self._unauthorised(headers, scope):
            return await refusal(scope, receive, send)
        if scope["method"] in _READING:  # no route reads its body, and it may have needed no token
            return await self._app(scope, receive, send)
        if (body := await self._body(receive)) is None:
            return None
        if refusal := await self._unfit(body):
            return await refusal(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _stranger(self, headers: Headers) -> Response | None:
        host = headers.get("host", "")
        # A page can point its own domain at 127.0.0.1, but cannot then hide that domain's name.
        if not self._tokens and not is_loopback(_hostname(host)):
            return problem(403, "Without a token, Host must be a loopback address.")
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            return problem(403, "Pages of another origin may not call this service.")
        return None

    def _unauthorised(self, headers: Headers, scope: Scope) -> Response | None:
        reads = scope["method"] in _READING
        if not self._tokens or (reads and self._is_public(scope["path"])):
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        given = given if scheme.lower() == "bearer" else ""
        if _is(self._tokens.write, given):
            return None
        if _is(self._tokens.read, given):
            return None if reads else problem(403, "This token may only read.")
        advice = "Send the header `Authorization: Bearer TOKEN`."
        return problem(401, advice, {"WWW-Authenticate": "Bearer"})

    async def _body(self, receive: Receive) -> bytes | None:
        """Return the body, or its start if it is too large. None if the caller has left."""
        chunks, size, more = [], 0, True
        while more and size <= self._most:
            if (message := await receive())["type"] != "http.request":
                return None
            chunks.append(message.get("body", b""))
            size, more = size + len(chunks[-1]), message.get("more_body", False)
        return b"".join(chunks)

    async def _unfit(self, body: bytes) -> Response | None:
        if len(body) > self._most:
            return problem(413, f"The body is over {self._most} bytes.")
        if not self._limits_nesting:
            return None
        if b"\0" in body:  # as in UTF-16, whose nesting is not measured
            return problem(422, "Send JSON in UTF-8.")
        is_small = len(body) <= _SMALL_BODY_BYTES
        if (nesting(body) if is_small else await run_in_threadpool(nesting, body)) > MAX_NESTING:
            return problem(422, f"The body is nested more than {MAX_NESTING} deep.")
        return None


def json_response(status: int, content: Any, headers: dict[str, str] | None = None) -> Response:
    # As ASCII, since it may quote half a surrogate pair, which UTF-8 cannot hold.
    try:
        text = json.dumps(content, allow_nan=False)
    except ValueError:  # a task file's NaN
        text = json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None))
    return Response(text, status, headers, media_type="application/json")


def problem(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    """FastAPI's callers read `detail`, and OpenAI's clients show only `error`."""
    return json_response(status, {"detail": detail, "error": {"message": detail}}, headers)


def explain_invalid(_: Request, error: RequestValidationError) -> Response:
    """Name the first few faults, and echo none of the input."""
    if isinstance(error.body, bytes):
        return problem(422, "Send JSON, with `Content-Type: application/json`.")
    faults = (f"{'.'.join(map(str, e['loc']))[:200]}: {e['msg']}" for e in error.errors()[:5])
    return problem(422, "; ".join(faults))


def _is(token: SecretStr | None, given: str) -> bool:
    expected = token.get_secret_value().encode() if token else b""
    return bool(expected) and hmac.compare_digest(given.encode(), expected)


def nesting(body: bytes) -> int:
    """Return how deep JSON goes, without parsing it."""
    brackets = np.frombuffer(_STRING.sub(b"", body).translate(None, _NOT_BRACKETS), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int32).max(initial=0))


def _hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None

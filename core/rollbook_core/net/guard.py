"""What stands before every HTTP service: tokens, other sites' pages, and limits on bodies."""

import hmac
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollbook_core.errors import ConfigError
from rollbook_core.net.chat_api.addresses import is_loopback
from rollbook_core.parsing import MAX_DEPTH, is_too_deep_json

_SMALL_BODY_BYTES = 1 << 16
_READ_METHODS = ("GET", "HEAD")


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
    """Refuses callers without a token, pages of other origins, and large or deep bodies."""

    def __init__(
        self,
        app: ASGIApp,
        tokens: Tokens,
        max_body_bytes: int,
        is_public: Callable[[str], bool],
        limits_nesting: bool = True,
    ) -> None:
        """`is_public` says which paths may be read without a token."""
        self._app, self._tokens, self._max_body_bytes = app, tokens, max_body_bytes
        self._is_public, self._limits_nesting = is_public, limits_nesting

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if refusal := self._check_origin(headers) or self._check_token(headers, scope):
            return await refusal(scope, receive, send)
        if (
            scope["method"] in _READ_METHODS
        ):  # no route reads its body, and it may have needed no token
            return await self._app(scope, receive, send)
        # Starlette's own refusal is plain text, so ours goes out by the unwrapped `send`.
        call = partial(self._call_with_checked_body, send)
        await RequestBodyLimitMiddleware(call, self._max_body_bytes)(scope, receive, send)

    async def _call_with_checked_body(
        self, send: Send, scope: Scope, receive: Receive, _wrapped_send: Send
    ) -> None:
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return None
        except HTTPException:
            refusal = problem(413, f"The body is over {self._max_body_bytes} bytes.")
            return await refusal(scope, receive, send)
        if self._limits_nesting and await _is_too_deep(body):
            refusal = problem(422, f"The body is nested more than {MAX_DEPTH} deep.")
            return await refusal(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _check_origin(self, headers: Headers) -> Response | None:
        host = headers.get("host", "")
        # A page can point its own domain at 127.0.0.1, but cannot then hide that domain's name.
        if not self._tokens and not is_loopback(_hostname(host)):
            return problem(403, "Without a token, Host must be a loopback address.")
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            return problem(403, "Pages of another origin may not call this service.")
        return None

    def _check_token(self, headers: Headers, scope: Scope) -> Response | None:
        reads = scope["method"] in _READ_METHODS
        if not self._tokens or (reads and self._is_public(scope["path"])):
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        # Anthropic's clients send their key in a header of its own.
        given = given if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        if _matches(self._tokens.write, given):
            return None
        if _matches(self._tokens.read, given):
            return None if reads else problem(403, "This token may only read.")
        advice = "Send the header `Authorization: Bearer TOKEN`."
        return problem(401, advice, {"WWW-Authenticate": "Bearer"})


async def _is_too_deep(body: bytes) -> bool:
    text = body.decode(json.detect_encoding(body), "replace")  # as FastAPI will read it
    if len(body) <= _SMALL_BODY_BYTES:
        return is_too_deep_json(text)
    return await run_in_threadpool(is_too_deep_json, text)


def json_response(status: int, content: object, headers: dict[str, str] | None = None) -> Response:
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


def _matches(token: SecretStr | None, given: str) -> bool:
    expected = token.get_secret_value().encode() if token else b""
    return bool(expected) and hmac.compare_digest(given.encode(), expected)


def _hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None

"""One connection to an MCP server, from its handshake to its end.

The SDK's contexts must be left by the task that entered them, and they cancel that task when the
transport fails. So each connection lives in a task of its own, and rollouts only borrow it.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any, Self

import anyio
import httpx2
from mcp import Client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from mcp.types import UNSUPPORTED_PROTOCOL_VERSION

from rollbook_core.errors import first_line
from rollbook_sampler.tools.mcp import HttpServer, Server, StdioServer
from rollbook_sampler.tools.mcp.libraries import new_client
from rollbook_sampler.tools.mcp.process import ServerProcess
from rollbook_sampler.tools.tool import MAX_REPLY_BYTES, START_SECONDS

if TYPE_CHECKING:
    from mcp.client._transport import ReadStream, TransportStreams
    from mcp.shared.message import SessionMessage

    _Incoming = ReadStream[SessionMessage | Exception]

_CLOSE_SECONDS = 5.0


class NotConnectedError(Exception):
    """The handshake failed, or the link was closed before it."""


class Link:
    def __init__(self, server: Server, *, with_session: bool = False) -> None:
        self.server = server
        self.refuses_version = False
        self._mode = "legacy" if with_session else "auto"
        self.is_usable = True  # whether it takes new calls
        self.session_expired = False  # if so, the server has run none of its latest calls
        self._process = ServerProcess(server) if isinstance(server, StdioServer) else None
        self._client: Client | None = None
        self._problem = "the connection was closed"
        self._refusal: str | None = None
        self._borrowers = 0
        self._handshake_over, self._ending = asyncio.Event(), asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + START_SECONDS)
        self.task = asyncio.create_task(self._run())

    @property
    def stderr(self) -> str:
        return self._process.stderr if self._process else ""

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Client]:
        self._borrowers += 1
        try:
            await self._handshake_over.wait()
            if self._client is None:
                raise NotConnectedError(self._problem)
            yield self._client
        finally:
            self._borrowers -= 1
            if not self.is_usable:
                self.retire()

    def retire(self) -> None:
        """Take no new calls, and end when those in flight have."""
        self.is_usable = False
        if not self._borrowers:
            self.end()

    def end(self) -> None:
        """Begin to close. `task` finishes when nothing is left."""
        self.is_usable = False
        if not (self._ending.is_set() or self.task.done()):
            self._ending.set()
            self._scope.deadline = anyio.current_time() + (_CLOSE_SECONDS if self._client else 0)

    async def _run(self) -> None:
        try:
            with self._scope:
                # Checking results against their schemas would cost each connection a listing.
                client = Client(
                    self._transport(), mode=self._mode, cache=None, validate_tool_results=False
                )
                async with client:
                    self._scope.deadline, self._client = math.inf, client
                    self._handshake_over.set()
                    await self._ending.wait()
            if self._scope.cancelled_caught and not self._ending.is_set():
                self._problem = f"it gave no answer in {START_SECONDS:g} s"
        except Exception as error:  # noqa: BLE001 - the SDK lets every transport's errors through
            self._problem = self._refusal or describe(error)
            cause = _first_error(error)
            self.refuses_version = (
                isinstance(cause, MCPError) and cause.code == UNSUPPORTED_PROTOCOL_VERSION
            )
        finally:
            self.is_usable = False
            self._handshake_over.set()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            if isinstance(self.server, HttpServer):
                read, write = await self._open_http(self.server, stack)
            else:
                assert self._process is not None
                read, write = await stack.enter_async_context(self._process.streams())
            yield _WatchedStream(read, self._on_disconnect), write

    async def _open_http(self, server: HttpServer, stack: AsyncExitStack) -> "TransportStreams":
        def make_client(*_: object, **__: object) -> httpx2.AsyncClient:
            client = new_client(server.url, server.headers)
            client.event_hooks["response"].append(self._note_refusal)
            return client

        if server.uses_sse:
            transport = sse_client(
                server.url, httpx_client_factory=make_client, max_sse_event_size=MAX_REPLY_BYTES
            )
        else:
            transport = streamable_http_client(
                server.url,
                http_client=await stack.enter_async_context(make_client()),
                max_sse_event_size=MAX_REPLY_BYTES,
                keep_open_on_network_error=True,
            )
        return await stack.enter_async_context(transport)

    async def _note_refusal(self, response: httpx2.Response) -> None:
        """The SDK's errors leave out the status, which is the best clue to a wrong URL or token."""
        status, request = response.status_code, response.request
        self._refusal = f"HTTP {status} {response.reason_phrase}" if status >= 400 else None
        has_id = request.method == "POST" and "mcp-session-id" in request.headers
        if not has_id or status not in (400, 404):
            return
        # For an unknown session the protocol asks for 404, but many servers send 400.
        if status == 404 or b"session" in (await response.aread()).lower():
            self.session_expired = True
            self.retire()

    def _on_disconnect(self) -> None:
        self.is_usable = False
        if self._client:  # before that, the handshake fails by itself and says why
            self.end()


class _WatchedStream:
    """A read stream that tells when it has ended, which the SDK's client does not."""

    def __init__(self, stream: "_Incoming", on_end: Callable[[], None]) -> None:
        self._stream, self._on_end = stream, on_end

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def __aiter__(self) -> "_Incoming":
        return aiter(self._stream)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._on_end()
        await self._stream.aclose()


def describe(error: BaseException) -> str:
    """Return the first line of the error that started it all."""
    error = _first_error(error)
    cause = error.__cause__
    return first_line(cause if isinstance(cause, httpx2.RequestError) else error)


def _first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error

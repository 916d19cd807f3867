"""Sessions on an OpenEnv server: one WebSocket each, and a queue for when the server is full.

A server allows one session unless its author has said more, and turns the next away at once. So
episodes that it turns away wait in line, and only the first in the line asks again.
"""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from rollbook_core.errors import first_line
from rollbook_core.net.chat_api.addresses import is_loopback
from rollbook_core.parsing import load_json, replace_surrogates
from rollbook_sampler.tools.tool import MAX_REPLY_BYTES, json_text

JsonObject = dict[str, Any]

FULL, INVALID = "CAPACITY_REACHED", "VALIDATION_ERROR"
_NO_SESSION = (FULL, "FACTORY_ERROR", "SESSION_ERROR")
_POLL_SECONDS, _CLOSE_SECONDS = 0.5, 5


class ServerError(Exception):
    """The server answered with an error, whose `code` this has, or did not answer."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class Session:
    def __init__(self, connection: ClientConnection, timeout: float) -> None:
        self._connection, self._timeout = connection, timeout
        self._is_in_step = True  # False while an answer is owed

    async def ask(self, kind: str, data: JsonObject | None = None) -> JsonObject:
        message = {"type": kind} if data is None else {"type": kind, "data": data}
        self._is_in_step = False
        try:
            async with asyncio.timeout(self._timeout):
                with suppress(ConnectionClosed):  # a full server says so first, and then hangs up
                    await self._connection.send(json.dumps(message))
                answer = load_json(await self._connection.recv(decode=True))
        except TimeoutError:
            raise ServerError(f"the server gave no answer in {self._timeout:g} s") from None
        except ConnectionClosed:
            raise ServerError("the server closed the connection") from None
        except ValueError as error:
            raise ServerError(f"the server's answer is not JSON: {error}") from None
        self._is_in_step = True
        match answer:
            case {"type": "error", "data": dict(problem)}:
                raise ServerError(_described(problem), problem.get("code"))
            case {"data": dict(found)}:
                return found
        raise ServerError(f"the server answered {answer!r:.80}, which is no OpenEnv message")

    async def close(self) -> None:
        """The server hangs up once it has freed the session, so the next can then have it."""
        try:
            with suppress(TimeoutError, ConnectionClosed):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    if self._is_in_step:
                        await self._connection.send(json.dumps({"type": "close"}))
                        await self._connection.wait_closed()
        finally:
            self._connection.transport.abort()


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url.rstrip("/").removesuffix("/ws"), timeout
        self._may_use_proxy = not is_loopback(urlsplit(url).hostname)
        self._action_schema: JsonObject | None = None
        self._reading_schema, self._line = asyncio.Lock(), asyncio.Lock()
        self._sessions: set[Session] = set()
        self._one_ended = asyncio.Event()

    async def action_schema(self) -> JsonObject:
        async with self._reading_schema:
            if self._action_schema is None:
                self._action_schema = await self._read_action_schema()
            return self._action_schema

    async def open_session(self) -> Session:
        if not self._line.locked() and (session := await self._try_to_open()):
            return session
        async with self._line:
            waiting_since = time.monotonic()
            while True:
                self._one_ended.clear()
                if session := await self._try_to_open():
                    return session
                if self._sessions:  # our own episodes will end, however long they take
                    waiting_since = time.monotonic()
                elif time.monotonic() - waiting_since > self._timeout:
                    raise ServerError(
                        f"others have held all of the server's sessions for {self._timeout:g} s. "
                        "Raise its max_concurrent_envs, or sampler.tool_timeout"
                    )
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._one_ended.wait(), _POLL_SECONDS)

    async def close_session(self, session: Session) -> None:
        try:
            await session.close()
        finally:
            self._sessions.discard(session)
            self._one_ended.set()

    async def _try_to_open(self) -> Session | None:
        """Return None if the server is full."""
        try:
            connection = await connect(
                f"ws{self._url[len('http') :]}/ws",
                open_timeout=self._timeout,
                ping_interval=None,  # a server that is busy with a step may not answer pings
                max_size=MAX_REPLY_BYTES,
                proxy=self._may_use_proxy or None,
            )
        except (OSError, WebSocketException) as error:
            raise ServerError(f"the server cannot be reached: {first_line(error)}") from None
        session = Session(connection, self._timeout)
        try:
            await session.ask("state")  # only an answer shows that we have a session
        except BaseException as error:
            code = error.code if isinstance(error, ServerError) else None
            if code is None or code in _NO_SESSION:  # some have no state before their first reset
                connection.transport.abort()
                if code == FULL:
                    return None
                raise
        self._sessions.add(session)
        return session

    async def _read_action_schema(self) -> JsonObject:
        try:
            async with httpx2.AsyncClient(trust_env=self._may_use_proxy) as client:
                response = await client.get(f"{self._url}/schema", timeout=self._timeout)
        except httpx2.HTTPError as error:
            raise ServerError(f"the server cannot be reached: {first_line(error)}") from None
        with suppress(ValueError):
            match load_json(response.text):
                case {"action": dict(schema)}:
                    return schema
        raise ServerError(
            f"/schema answered {response.status_code} with no schema of actions, "
            "so this is no OpenEnv server"
        )


def _described(error: JsonObject) -> str:
    problems = [
        f"{'.'.join(map(str, each.get('loc', ())))}: {each.get('msg')}"
        for each in error.get("errors") or ()
        if isinstance(each, dict)
    ]
    return replace_surrogates("; ".join(problems) or str(error.get("message") or json_text(error)))

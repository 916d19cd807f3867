"""Calling an MCP server over a connection that opens on demand, and again after it is lost."""

import asyncio
import logging
from contextlib import suppress

from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from rollbook_core.redaction import hide
from rollbook_sampler.tools.images import decode_image
from rollbook_sampler.tools.mcp import Server
from rollbook_sampler.tools.mcp.link import Link, NotConnectedError, describe
from rollbook_sampler.tools.tool import (
    START_SECONDS,
    Arguments,
    CallError,
    Tool,
    ToolOutput,
    ToolServerError,
    json_text,
    timed_out,
)

MAX_PAGES = 1000
_PROBE_SECONDS = 5.0

logger = logging.getLogger(__name__)


class Connection:
    def __init__(self, server: Server, timeout: float, with_sessions: set[Server]) -> None:
        """`with_sessions` are the servers to ask for a session. All connections share the set."""
        self._server, self._timeout, self._with_sessions = server, timeout, with_sessions
        self._link: Link | None = None
        self._links: set[Link] = set()  # with those that are still ending
        self._probe: asyncio.Task[None] | None = None
        self._reported: Link | None = None
        self._is_closed = False

    async def list_tools(self) -> list[Tool]:
        link = self._current()
        try:
            async with link.borrow() as client, asyncio.timeout(START_SECONDS):
                return await self._list_pages(client)
        except NotConnectedError as error:
            if link.refuses_version and self._server in self._with_sessions:
                self._with_sessions.remove(self._server)  # it speaks only the newest protocol
                return await self.list_tools()
            problem = f"cannot connect: {error}"
        except TimeoutError:
            problem = f"it did not list its tools in {START_SECONDS:g} s"
        except (MCPError, ValueError) as error:
            problem = f"cannot list its tools: {describe(error)}"
        raise ToolServerError(self._error_message(link, problem))

    async def call(self, tool: Tool, arguments: Arguments) -> ToolOutput:
        return await self._call(tool.name, arguments, may_resend=True)

    def end(self) -> list[asyncio.Task[None]]:
        """Begin to close, and return the tasks to wait for."""
        self._is_closed = True
        for link in self._links:
            link.end()
        if self._probe:
            self._probe.cancel()
        return [link.task for link in self._links] + ([self._probe] if self._probe else [])

    def _current(self) -> Link:
        if self._is_closed:
            raise CallError("server unavailable", "The connection has been closed.")
        if self._link is None or not self._link.is_usable:
            self._link = link = Link(self._server, with_session=self._server in self._with_sessions)
            self._links.add(link)
            link.task.add_done_callback(lambda _: self._links.discard(link))
        return self._link

    async def _list_pages(self, client: Client) -> list[Tool]:
        tools: dict[str, Tool] = {}
        server, cursor = self._server, None
        for _ in range(MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            for each in page.tools:
                about, schema = each.description or "", each.input_schema
                tools[each.name] = Tool(server.name, each.name, about, schema, server)
            if not (cursor := page.next_cursor):
                return [tools[name] for name in sorted(tools)]
        raise ValueError(f"the list has more than {MAX_PAGES} pages")

    async def _call(self, name: str, arguments: Arguments, *, may_resend: bool) -> ToolOutput:
        if self._probe and not self._probe.done():
            await asyncio.wait([self._probe])
        link = self._current()
        try:
            async with link.borrow() as client, asyncio.timeout(self._timeout):
                return _read_result(await client.call_tool(name, arguments))
        except TimeoutError:
            if link is self._link and (self._probe is None or self._probe.done()):
                self._probe = asyncio.create_task(self._retire_if_stuck(link))
            raise timed_out(self._timeout) from None
        except (NotConnectedError, ConnectionClosedError) as error:
            self._report(link, describe(error))
            raise CallError("server unavailable", describe(error)) from None
        except MCPError as error:
            if not (link.session_expired and may_resend):
                raise CallError("tool failed", error.message) from None
        return await self._call(name, arguments, may_resend=False)

    async def _retire_if_stuck(self, link: Link) -> None:
        """A tool that blocks its whole server would otherwise fail every later call too."""
        if not link.is_usable:
            return
        try:
            async with link.borrow() as client, asyncio.timeout(min(self._timeout, _PROBE_SECONDS)):
                with suppress(MCPError, ValueError):
                    await client.list_tools()
        except TimeoutError:
            self._report(link, "it has stopped answering")
            link.retire()

    def _report(self, link: Link, problem: str) -> None:
        if link is not self._reported:  # once, not for every call that was in flight
            self._reported = link
            logger.warning(
                "%s", self._error_message(link, f"{problem}. The next call connects again")
            )

    def _error_message(self, link: Link, problem: str) -> str:
        lines = hide(link.stderr).strip().splitlines()[-10:]
        tail = "".join(f"\n  {line[:300]}" for line in lines)
        message = hide(f"{self._server}: {problem.rstrip('.')}.")
        return f"{message} Its stderr ends:{tail}" if tail else message


def _read_result(result: types.CallToolResult) -> ToolOutput:
    """Turn the blocks of a result into text and images."""
    texts, images = [], []
    for block in result.content:
        part = block.resource if isinstance(block, types.EmbeddedResource) else block
        if isinstance(part, types.TextContent | types.TextResourceContents):
            texts.append(part.text)
        elif isinstance(part, types.ImageContent):
            images.append(decode_image(part.mime_type, part.data))
        elif isinstance(part, types.ResourceLink):
            texts.append(f"[{part.name}]({part.uri})")
        elif isinstance(part, types.BlobResourceContents) and "image/" in (part.mime_type or ""):
            images.append(decode_image(part.mime_type or "", part.blob))
        else:
            texts.append(f"[{part.mime_type or 'binary'} content left out]")
    text, structured = "\n".join(texts), result.structured_content
    # Servers repeat a structured result as text, so it is shown only when they have not.
    if not text and structured is not None:
        text = json_text(structured)
    if result.is_error:
        raise CallError("tool failed", text)
    return ToolOutput(text, tuple(images), structured)

"""An MCP manager: one HTTP service that fronts many servers under `/mcpapi`."""

import asyncio
import re
from typing import Any
from urllib.parse import quote

import httpx2

from rollbook_core.errors import first_line
from rollbook_core.parsing import load_json
from rollbook_core.redaction import hide
from rollbook_sampler.tools.images import decode_image
from rollbook_sampler.tools.mcp.libraries import new_client
from rollbook_sampler.tools.settings import ALL_SERVERS
from rollbook_sampler.tools.tool import (
    MAX_REPLY_BYTES,
    START_SECONDS,
    Arguments,
    CallError,
    Tool,
    ToolOutput,
    ToolServerError,
    as_text,
    timed_out,
)

_Body = dict[str, Any]  # the JSON object of a reply

RETRY_DELAYS = (1.0, 1.5, 2.25)
# Code that ran out of time once will do so again, and may have had effects.
_CODE_TOOL = "execute_code"
_CODE_TIMEOUT = re.compile(r"execution[ _](has )?time(d[ _]| )?out", re.IGNORECASE)
_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,")


class _StatusError(CallError):
    def __init__(self, status: int, detail: object) -> None:
        super().__init__(f"HTTP {status}", as_text(detail))
        self.status = status


class Manager:
    def __init__(self, url: str, headers: dict[str, str], timeout: float) -> None:
        self._url, self._timeout = url.rstrip("/"), timeout
        self._client = new_client(url, headers)
        self._headers = headers
        self.servers: list[str] = []

    def with_own_cookies(self) -> "Manager":
        """Its protocol has no sessions, so only a cookie can tell rollouts apart."""
        manager = Manager(self._url, self._headers, self._timeout)
        manager.servers = self.servers
        return manager

    async def close(self) -> None:
        await self._client.aclose()

    async def list_tools(self, only: str) -> list[Tool]:
        try:
            async with asyncio.timeout(START_SECONDS):
                return await self._list_tools(only)
        except TimeoutError:
            problem = f"it did not list its tools in {START_SECONDS:g} s"
        except CallError as error:
            detail = " ".join(hide(error.detail).split())[:300].rstrip(".")
            problem = f"{error.error}: {detail}"
        except (LookupError, TypeError, AttributeError):
            problem = "its reply is not a list of servers or tools"
        raise ToolServerError(f"MCP manager at {self._url}: {problem}.")

    async def call(self, tool: Tool, arguments: Arguments) -> ToolOutput:
        target = f"{tool.server}.{tool.name}" if self.servers else tool.name
        route, may_repeat = f"tool/{quote(target, safe='')}", tool.name != _CODE_TOOL
        body = await self._request(route, arguments, self._timeout, retry_timeouts=may_repeat)
        if body.get("status") == "error":
            keys = ("detail", "error", "message", "content")
            raise CallError("tool failed", as_text(next((body[k] for k in keys if k in body), "")))
        if "content" not in body:
            raise CallError("tool failed", "The manager's reply has no content.")
        return _read_content(body["content"])

    async def _list_tools(self, only: str) -> list[Tool]:
        try:
            listed = await self._request("servers", None, START_SECONDS)
        except _StatusError as error:
            if error.status != 404:
                raise
            # A manager that does not name its servers still lists their tools.
            return await self._tools_at("tools", "manager") if only == ALL_SERVERS else []
        self.servers = sorted(map(str, listed["servers"]))
        return [
            tool
            for server in self.servers
            if only in (ALL_SERVERS, server)
            for tool in await self._tools_at(f"server/{quote(server, safe='')}/tools", server)
        ]

    async def _tools_at(self, route: str, server: str) -> list[Tool]:
        tools = []
        for entry in (await self._request(route, None, START_SECONDS))["tools"]:
            function = entry["function"]
            name = function["name"].removeprefix(f"{server}.")
            parameters = {"type": "object", **(function.get("parameters") or {})}
            tools.append(Tool(server, name, function.get("description") or "", parameters, self))
        return sorted(tools, key=lambda tool: tool.name)

    async def _request(
        self,
        route: str,
        arguments: Arguments | None,
        seconds: float,
        *,
        retry_timeouts: bool = True,
    ) -> _Body:
        delays = iter(RETRY_DELAYS)
        while True:
            try:
                async with asyncio.timeout(seconds):
                    return await self._attempt(route, arguments)
            except TimeoutError:
                failure, may_retry = timed_out(seconds), retry_timeouts
            except httpx2.RequestError as error:
                failure, may_retry = CallError("server unavailable", first_line(error)), True
            except _StatusError as error:
                failure = error
                may_retry = error.status >= 500 and not _CODE_TIMEOUT.search(error.detail)
            if not may_retry or (delay := next(delays, None)) is None:
                raise failure
            await asyncio.sleep(delay)

    async def _attempt(self, route: str, arguments: Arguments | None) -> _Body:
        method, data = "GET" if arguments is None else "POST", bytearray()
        async with self._client.stream(method, f"{self._url}/{route}", json=arguments) as response:
            async for chunk in response.aiter_bytes():
                data += chunk
                if len(data) > MAX_REPLY_BYTES:
                    raise CallError(
                        "tool failed", f"The reply is over {MAX_REPLY_BYTES >> 20} MiB."
                    )
        body = _decoded(text := data.decode(errors="replace"))
        if not response.is_success:
            detail = body.get("detail", text) if isinstance(body, dict) else text
            raise _StatusError(response.status_code, detail or response.reason_phrase)
        if not isinstance(body, dict):
            raise CallError("bad reply", "The manager's reply is not a JSON object.")
        # Some managers send their failures with HTTP 200.
        status = body.get("status_code")
        if isinstance(status, int) and status >= 400 and "detail" in body:
            raise _StatusError(status, body["detail"])
        return body


def _read_content(content: object) -> ToolOutput:
    if isinstance(content, list) and content and all(map(_is_part, content)):
        texts = [part["text"] for part in content if part["type"] == "text"]
        urls = [part["image_url"]["url"] for part in content if part["type"] == "image_url"]
        # An image at any other URL would have to be fetched, from a host the config never named.
        inline = [found for url in urls if (found := _DATA_URL.match(url))]
        links = [f"[image]({url})" for url in urls if not _DATA_URL.match(url)]
        content = "\n".join(texts + links)
        if inline:
            images = (decode_image(found[1], found.string[found.end() :]) for found in inline)
            return ToolOutput(content, tuple(images))
    value = _decoded(content) if isinstance(content, str) else content
    if value == {}:
        raise CallError("tool failed", "The tool returned nothing.")
    if isinstance(value, dict) and "error" in value:
        rest = {key: each for key, each in value.items() if key != "error"}
        detail = rest["detail"] if rest.keys() == {"detail"} else rest or ""
        raise CallError(as_text(value["error"]), as_text(detail))
    is_json_text = value is not content
    if is_json_text or isinstance(value, dict):
        return ToolOutput(as_text(content))
    return ToolOutput(as_text({"result": value}))


def _is_part(part: object) -> bool:
    """Whether this is text or an image, as in the content of an OpenAI message."""
    match part:
        case {"type": "text", "text": str()}:
            return True
        case {"type": "image_url", "image_url": {"url": str()}}:
            return True
    return False


def _decoded(text: str) -> object:
    """Return the value of JSON text, and any other text itself."""
    try:
        return load_json(text, allow_duplicate_keys=True)
    except ValueError:
        return text

"""A sampler's tools: listed once at the start, and lent to each episode.

With `tool_connections: shared`, all episodes call through the connections that listed the tools.
By default each rollout has its own connections, cookies and copies of the user's modules, so that
none sees another's state. These are made at the rollout's first call, and closed when it ends.
"""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_core.plugins.loading import load_function
from rollbook_core.redaction import remember_secret
from rollbook_sampler.tools.catalog import Catalog
from rollbook_sampler.tools.interpreter import PythonTool
from rollbook_sampler.tools.mcp import HttpServer, Server, StdioServer
from rollbook_sampler.tools.mcp.libraries import hidden_in_library_logs
from rollbook_sampler.tools.mcp.manager import Manager
from rollbook_sampler.tools.mcp.server_file import read_server_file
from rollbook_sampler.tools.python.functions import Function
from rollbook_sampler.tools.python.module_copies import ModuleCopies
from rollbook_sampler.tools.python.threads import call_off_the_loop
from rollbook_sampler.tools.session import Run, ToolSession
from rollbook_sampler.tools.settings import ALL_SERVERS, PYTHON_TOOL, ToolSettings
from rollbook_sampler.tools.tool import (
    START_SECONDS,
    Arguments,
    CallError,
    JsonSchema,
    Tool,
    ToolOutput,
)

if TYPE_CHECKING:
    from rollbook_sampler.tools.mcp.connection import Connection

_PROCESSES_PER_CORE, _MAX_PROCESSES = 8, 64
_URL_SERVER = "mcp"  # the name of a server given by `mcp_manager_url`
_SLOW_COPY_SECONDS = 1.0

Connections = dict[Server, "Connection"]

logger = logging.getLogger(__name__)


@asynccontextmanager
async def open_toolbox(
    settings: ToolSettings, *, has_environment: bool = False
) -> AsyncIterator["Toolbox"]:
    """Connect to every server and list its tools.

    An environment's functions are not known yet, so with `has_environment` it is the first
    session that checks the patterns and names in the settings.
    """
    async with AsyncExitStack() as stack:
        toolbox = Toolbox(settings)
        await toolbox._open(stack)
        if not has_environment:
            toolbox._check(toolbox._catalog)
        yield toolbox


class Toolbox:
    def __init__(self, settings: ToolSettings) -> None:
        self._settings = settings
        token = settings.mcp_auth_token.get_secret_value() if settings.mcp_auth_token else ""
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._server_names, self._servers = self._find_servers()
        remember_secret(token)
        self._functions: dict[Function, str] = {}
        default = min(_PROCESSES_PER_CORE * (os.cpu_count() or 1), _MAX_PROCESSES)
        self._processes = asyncio.Semaphore(settings.max_tool_processes or default)
        # The newest protocol has no sessions, by which an HTTP server tells rollouts apart.
        self._with_sessions: set[Server] = {
            server
            for server in self._servers
            if isinstance(server, HttpServer) and settings.tool_connections == "per_rollout"
        }
        self._python = PythonTool(settings) if PYTHON_TOOL in settings.tools else None
        self._tools: list[Tool] = []
        self._catalog = Catalog([], settings)
        self._is_checked = False
        self._shared: Connections | None = None
        self._connections: set[Connection] = set()  # all that may still be open

    @property
    def schemas(self) -> list[JsonSchema]:
        return self._catalog.schemas

    def new_modules(self) -> ModuleCopies | None:
        """Return the user's modules for one episode's environment and tools, unless all share."""
        return ModuleCopies() if self._settings.tool_connections == "per_rollout" else None

    @asynccontextmanager
    async def session(
        self, functions: Iterable[Callable[..., object]] = (), modules: ModuleCopies | None = None
    ) -> AsyncIterator[ToolSession]:
        """Lend the tools to one episode, with `functions` as further tools of its own."""
        settings = self._settings
        own = [Function(each, settings.tool_timeout).as_tool("env") for each in functions]
        catalog = Catalog(self._tools + own, settings) if own else self._catalog
        self._check(catalog)
        async with AsyncExitStack() as stack:
            run = await stack.enter_async_context(self._sources(modules))
            if self._python:
                run = await stack.enter_async_context(self._python.for_episode(run))
            yield ToolSession(catalog, run, settings)

    @asynccontextmanager
    async def _sources(self, modules: ModuleCopies | None) -> AsyncIterator[Run]:
        if self._shared is not None:
            yield partial(_call_shared, self._shared)
            return
        connections = self._new_connections()
        sources = _RolloutSources(
            connections,
            self._functions,
            modules or ModuleCopies(),
            self._processes,
            self._settings.tool_timeout,
        )
        try:
            yield sources.call
        finally:
            try:
                await self._close(connections.values())
            finally:
                await sources.close()

    def _find_servers(self) -> tuple[list[str], list[Server]]:
        """Return the names of all servers but the manager's, and those that are to be used."""
        settings, wanted = self._settings, self._settings.mcp_server_name
        entries = read_server_file(settings.mcp_servers) if settings.mcp_servers else {}
        names = list(entries)
        servers = [each.server() for each in entries.values() if wanted in (ALL_SERVERS, each.name)]
        if settings.mcp_manager_url and not settings.has_manager:
            names.append(_URL_SERVER)
            if wanted in (ALL_SERVERS, _URL_SERVER):
                servers.append(HttpServer(_URL_SERVER, settings.mcp_manager_url, self._headers))
        return names, servers

    async def _open(self, stack: AsyncExitStack) -> None:
        settings = self._settings
        self._functions = {
            Function(load_function(name), settings.tool_timeout): name
            for name in settings.tool_functions
        }
        functions = [
            function.as_tool("python", name.rpartition(":")[2])
            for function, name in self._functions.items()
        ]
        if settings.tool_connections == "per_rollout":
            try_copying("sampler.tools", settings.tool_functions)
        if self._python:
            await (await stack.enter_async_context(self._python.sandbox)).check()
            functions.append(self._python.tool)
        stack.enter_context(hidden_in_library_logs())
        stack.push_async_callback(self._close, self._connections)
        managed = await self._open_manager(stack) if settings.has_manager else []
        if (wanted := settings.mcp_server_name) not in (ALL_SERVERS, *self._server_names):
            names = self._server_names
            hint = did_you_mean(wanted, names) or f" The servers are: {', '.join(names) or 'none'}."
            raise ConfigError(f"sampler.mcp_server_name: no server is called {wanted}.{hint}")
        self._tools = await self._open_servers() + managed + functions
        if settings.has_tools and not self._tools:
            raise ConfigError("The MCP servers offer no tools.")
        self._catalog = Catalog(self._tools, settings)

    async def _open_manager(self, stack: AsyncExitStack) -> list[Tool]:
        settings = self._settings
        assert settings.mcp_manager_url is not None
        manager = Manager(settings.mcp_manager_url, self._headers, settings.tool_timeout)
        stack.push_async_callback(manager.close)
        tools = await manager.list_tools(settings.mcp_server_name)
        self._server_names += manager.servers
        return tools

    async def _open_servers(self) -> list[Tool]:
        connections = self._new_connections()
        try:
            async with asyncio.TaskGroup() as group:
                listings = [group.create_task(each.list_tools()) for each in connections.values()]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if self._settings.tool_connections == "shared":
            self._shared = connections
        else:
            await self._close(connections.values())
        return [tool for listing in listings for tool in listing.result()]

    def _check(self, catalog: Catalog) -> None:
        if not self._is_checked:
            catalog.check_settings()
            self._is_checked = True

    def _new_connections(self) -> Connections:
        if not self._servers:
            return {}
        from rollbook_sampler.tools.mcp.connection import Connection

        timeout = self._settings.tool_timeout
        made = {
            server: Connection(server, timeout, self._with_sessions) for server in self._servers
        }
        self._connections.update(made.values())
        return made

    async def _close(self, connections: Iterable["Connection"]) -> None:
        """If this is cancelled they still close, and the toolbox waits for them at its end."""
        closing = list(connections)
        if tasks := [task for connection in closing for task in connection.end()]:
            await asyncio.wait(tasks)
        self._connections.difference_update(closing)


def try_copying(setting: str, names: list[str]) -> None:
    """A module that cannot run twice would otherwise fail every call."""
    advice = "If it keeps no state, set sampler.tool_connections to shared."
    copies = ModuleCopies()
    for name in names:
        began = time.monotonic()
        try:
            copies.function(name)
        except Exception as error:  # it is the user's code
            raise ConfigError(
                f"{setting}: each rollout loads {name} for itself, but loading it again "
                f"raised {error!r}. {advice}"
            ) from error
        if (seconds := time.monotonic() - began) > _SLOW_COPY_SECONDS:
            logger.warning("Each rollout takes %.0f s to load %s. %s", seconds, name, advice)


async def _call_shared(connections: Connections, tool: Tool, arguments: Arguments) -> ToolOutput:
    assert not isinstance(tool.source, PythonTool)
    if isinstance(tool.source, Manager | Function):
        return await tool.source.call(tool, arguments)
    return await connections[tool.source].call(tool, arguments)


class _RolloutSources:
    """What runs one rollout's calls. None of it is ever used by another rollout."""

    def __init__(
        self,
        connections: Connections,
        functions: Mapping[Function, str],
        modules: ModuleCopies,
        processes: asyncio.Semaphore,
        timeout: float,
    ) -> None:
        self._functions, self._processes, self._timeout = functions, processes, timeout
        self._sources: dict[object, Connection | Manager | Function] = dict(connections.items())
        self._modules = modules
        self._lock = asyncio.Lock()
        self._has_permit = False

    async def call(self, tool: Tool, arguments: Arguments) -> ToolOutput:
        assert not isinstance(tool.source, PythonTool)
        async with self._lock:
            source = await self._own(tool.source)
        return await source.call(tool, arguments)

    async def close(self) -> None:
        """Call this once the connections are closed."""
        if self._has_permit:
            self._processes.release()
        for source in self._sources.values():
            if isinstance(source, Manager):
                await source.close()

    async def _own(self, source: Server | Manager | Function) -> "Connection | Manager | Function":
        # One permit covers all of a rollout's servers, so none holds one and waits for another.
        if isinstance(source, StdioServer) and not self._has_permit:
            self._has_permit = await self._processes.acquire()
        if source not in self._sources:
            if isinstance(source, Manager):
                self._sources[source] = source.with_own_cookies()
            elif isinstance(source, Function):
                self._sources[source] = await self._copy(source)
        return self._sources[source]

    async def _copy(self, function: Function) -> Function:
        if (name := self._functions.get(function)) is None:
            return function  # a method of the rollout's own environment
        try:
            async with asyncio.timeout(max(START_SECONDS, self._timeout)):
                copy = await call_off_the_loop(partial(self._modules.function, name))
        except (Exception, SystemExit) as error:  # it is the user's code
            raise CallError("tool failed", f"Loading {name} again raised {error!r}.") from error
        assert callable(copy)
        return Function(copy, self._timeout)

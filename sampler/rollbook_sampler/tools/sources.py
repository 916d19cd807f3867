"""What runs a rollout's calls: its connections to servers, and its copies of Python functions."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from rollbook_sampler.tools.mcp.manager import Manager
from rollbook_sampler.tools.mcp.servers import Server, StdioServer
from rollbook_sampler.tools.python.functions import Function
from rollbook_sampler.tools.python.module_copies import ModuleCopies
from rollbook_sampler.tools.python.threads import call_off_the_loop
from rollbook_sampler.tools.tool import START_SECONDS, CallError, Reply, Tool

if TYPE_CHECKING:
    from rollbook_sampler.tools.mcp.connection import Connection

Connections = dict[Server, "Connection"]


async def call_shared(connections: Connections, tool: Tool, arguments: dict[str, Any]) -> Reply:
    reply: Reply = await connections.get(tool.source, tool.source).call(tool, arguments)
    return reply


class OwnSources:
    """One rollout's. Each is made at its first call, and none is ever used by another rollout."""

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
        self._making = asyncio.Lock()
        self._has_processes = False

    async def call(self, tool: Tool, arguments: dict[str, Any]) -> Reply:
        async with self._making:
            source = await self._own(tool.source)
        return await source.call(tool, arguments)

    async def close(self) -> None:
        """Call this once the connections are closed."""
        if self._has_processes:
            self._processes.release()
        for source in self._sources.values():
            if isinstance(source, Manager):
                await source.close()

    async def _own(self, source: Server | Manager | Function) -> "Connection | Manager | Function":
        # One turn covers all of a rollout's servers, so none holds a turn and waits for another.
        if isinstance(source, StdioServer) and not self._has_processes:
            self._has_processes = await self._processes.acquire()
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
        return Function(copy, self._timeout)

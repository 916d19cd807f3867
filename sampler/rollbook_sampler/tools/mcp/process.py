"""A stdio server's process: starting it, keeping the end of its stderr, and ending all of it.

A server may start children, so it is its whole process group that is killed. A small shell
process does that if the sampler itself is killed first.
"""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

import anyio
from mcp.client.stdio import StdioServerParameters, stdio_client

from rollbook_sampler.tools.mcp import StdioServer

if TYPE_CHECKING:
    from mcp.client._transport import TransportStreams

_KEPT_BYTES = 2**14
_POLL_SECONDS = 0.25
# The SDK gives the server a process group, but does not tell its id, and ends the group only if
# the server refuses to exit. So the server announces it.
_ANNOUNCE = 'echo "group $$" >&2; exec "$@"'
# The read returns when this process dies, even of SIGKILL.
_GUARD = 'read _; kill -s KILL -- "-$1"'


class ServerProcess:
    def __init__(self, server: StdioServer) -> None:
        self._server = server
        self._stderr = b""
        self._group: int | None = None
        self._guard: subprocess.Popen[bytes] | None = None

    @property
    def stderr(self) -> str:
        """The end of what the server wrote there."""
        return self._stderr.decode(errors="replace")

    @asynccontextmanager
    async def streams(self) -> AsyncIterator["TransportStreams"]:
        parameters, loop = self._parameters(), asyncio.get_running_loop()
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        loop.add_reader(reading, self._read_stderr, reading)
        watching = asyncio.create_task(self._end_group_with_server())
        with open(writing, "w") as errlog:
            try:
                # Cancelled while it spawns, the SDK would kill the server but not wait for it.
                with anyio.CancelScope(shield=True) as spawning:
                    async with stdio_client(parameters, errlog) as streams:
                        spawning.shield = False
                        yield streams
            finally:
                watching.cancel()
                loop.remove_reader(reading)
                self._read_stderr(reading)
                os.close(reading)
                self._end_group()

    def _parameters(self) -> StdioServerParameters:
        server = self._server
        inherited = server.env.get("PATH", os.environ.get("PATH", os.defpath))
        path = os.pathsep.join([os.path.dirname(sys.executable), inherited])
        is_path = os.sep in server.command
        found = shutil.which(server.cwd / server.command if is_path else server.command, path=path)
        if found is None:
            place = f"executable in {server.cwd}" if is_path else "on PATH"
            hint = "; its arguments belong in `args`" if " " in server.command else ""
            raise FileNotFoundError(
                f"the command {server.command.split(' ')[0]} is not {place}{hint}"
            )
        return StdioServerParameters(
            command="/bin/sh",
            args=["-c", _ANNOUNCE, "sh", str(found), *server.args],
            env=server.env | {"PATH": path},
            cwd=server.cwd,
        )

    def _read_stderr(self, descriptor: int) -> None:
        with suppress(BlockingIOError):
            self._stderr += os.read(descriptor, 2**16)
        if self._guard is None and (found := re.search(rb"(?m)^group (\d+)\n", self._stderr)):
            self._stderr, self._group = self._stderr[found.end() :], int(found[1])
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "sh", str(self._group)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._stderr = self._stderr[-_KEPT_BYTES:]

    async def _end_group_with_server(self) -> None:
        """A child that inherited the server's stdout would hide the server's death."""
        with suppress(ProcessLookupError, PermissionError):
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                if self._group:
                    os.kill(self._group, 0)
        self._end_group()

    def _end_group(self) -> None:
        if self._group and self._guard:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group, signal.SIGKILL)
            self._group = None  # the id may now go to another process
            self._guard.kill()
            self._guard.communicate()

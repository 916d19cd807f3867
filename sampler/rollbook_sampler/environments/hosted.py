"""TextArena's games and Gymnasium's environments, each episode in a process of its own.

They draw from Python's global `random`, in `step` as well as in `reset`. In one process, episodes
that run side by side would take each other's draws, and a group's rollouts would not get the same
game. So a host process imports the package once, and forks for each episode. A game that hangs can
then be ended too.
"""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from rollbook_core.named import require_extra
from rollbook_core.redaction import hide
from rollbook_core.types import Task
from rollbook_sampler.environments.base import (
    RESET_OPTIONS,
    Environment,
    EnvironmentFailedError,
    EnvironmentKind,
    Step,
    move_in,
    seed_of,
)
from rollbook_sampler.environments.names import parse_environment
from rollbook_sampler.tools.python.module_copies import ModuleCopies
from rollbook_sampler.tools.tool import MAX_REPLY_BYTES

logger = logging.getLogger(__name__)

_IMPORT_SECONDS = 600


class HostedGames(EnvironmentKind):
    def __init__(self, name: str, timeout: float) -> None:
        super().__init__(name, timeout)
        self._named = kind, game, _ = parse_environment(name)
        source, _, attribute = game.rpartition(":")
        if not (kind == "gymnasium" and source and attribute.isidentifier()):  # a class needs none
            require_extra(kind, f"sampler.environment: {name}")
        self._host: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._starting = asyncio.Lock()

    def new(self) -> Environment:
        return _HostedGame(self)

    @property
    def reads(self) -> list[str] | None:
        return ["seed"] if self._named.kind == "textarena" else super().reads

    def problem_with(self, task: Task) -> str | None:
        if self._named.kind == "textarena" and task.columns.get(RESET_OPTIONS):
            return f"a TextArena game takes no `{RESET_OPTIONS}`. Give its options with its name"
        return super().problem_with(task)

    async def fork(self) -> socket.socket:
        """Return a connection to a new process."""
        async with self._starting:
            if self._host is None or self._host[0].poll() is not None:
                await self._start()
        assert self._host is not None
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # the episode's first call reports a dead host
            socket.send_fds(self._host[1], [b"."], [theirs.fileno()])
        return ours

    async def close(self) -> None:
        if self._host:
            (process, control), self._host = self._host, None
            control.close()
            process.kill()
            process.wait()

    async def _start(self) -> None:
        await self.close()
        control, theirs = socket.socketpair()
        paths = os.pathsep.join(filter(None, sys.path))
        with theirs:
            order = json.dumps([theirs.fileno(), self.timeout, *self._named])
            process = subprocess.Popen(
                [sys.executable, "-Pm", f"{__package__}.host", order],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the sampler, whose end the host notices
                # A game that walks over a set must be the same in every sampler.
                env=os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": "0"},
            )
        self._host, problem = (process, control), "its process ended as it started"
        try:
            control.setblocking(False)
            async with asyncio.timeout(_IMPORT_SECONDS):
                if said := await asyncio.get_running_loop().sock_recv(control, 2**16):
                    problem = json.loads(said)
            control.setblocking(True)
        except TimeoutError:
            problem = f"it was not imported in {_IMPORT_SECONDS} s"
        finally:
            if problem:
                await self.close()
        if problem:
            raise EnvironmentFailedError(hide(f"{self.name}: {problem}"))


class _HostedGame(Environment):
    def __init__(self, kind: HostedGames) -> None:
        super().__init__(kind.name)
        self._kind = kind
        self._is_waiting = False  # whether its process can take a call

    async def make(self, modules: ModuleCopies | None = None) -> None:
        try:
            self._reader, self._writer = await asyncio.open_connection(
                sock=await self._kind.fork(), limit=MAX_REPLY_BYTES
            )
        except OSError as error:
            raise self._failure("starting", f"failed: {error}") from error
        self._is_waiting = True

    async def reset(self, task: Task, seed: int) -> str | None:
        seen: str = await self._call("reset", seed_of(task, seed), task.columns.get(RESET_OPTIONS))
        return seen

    async def step(self, reply: str) -> Step:
        seen, reward, is_over = await self._call("step", move_in(reply))
        return seen, self._add_reward("step", reward), is_over

    async def close(self) -> None:
        try:
            if self._is_waiting:
                await self._call("close")
        except EnvironmentFailedError as error:
            logger.warning("%s", error)
        finally:
            self._writer.transport.abort()

    async def _call(self, hook: str, *arguments: object) -> Any:
        self._is_waiting = False
        try:
            async with asyncio.timeout(self._kind.timeout):
                self._writer.write(f"{json.dumps([hook, *arguments])}\n".encode())
                result, problem = json.loads(await self._reader.readuntil())
        except TimeoutError:
            raise self._failure(hook, f"did not return in {self._kind.timeout:g} s") from None
        except (EOFError, ConnectionError):
            raise self._failure(hook, "ended its process") from None
        except asyncio.LimitOverrunError:
            raise self._failure(hook, f"returned over {MAX_REPLY_BYTES:,} bytes") from None
        self._is_waiting = True
        if problem:
            raise self._failure(hook, problem)
        return result

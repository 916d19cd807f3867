"""A sandboxed Python whose variables and files last from one call to the next.

Under bubblewrap it is one process, which is frozen between calls. A SandboxFusion server keeps
nothing, so there each call first runs the earlier ones again.
"""

import secrets
import signal
from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from dataclasses import dataclass

from rollbook_core.sandbox.base import MB, Limit, Sandbox, module_of
from rollbook_core.sandbox.bubblewrap import BubblewrapSandbox, Jail

_CELLS = "rollbook_core.sandbox.inside.cells"
_TIMED_OUT = "timed out"
_GRACE_SECONDS = 3  # for code that is interrupted to stop, before it is killed


@dataclass(frozen=True)
class Cell:
    output: str  # what it printed, with any traceback and the value of a last expression
    limit: Limit | None = None
    has_lost_state: bool = False  # its process ended, so the next call starts afresh


class Interpreter(ABC):
    """It starts at the first call, and takes one call at a time."""

    @abstractmethod
    async def run(self, code: str, timeout: float) -> Cell:
        """Raise SandboxError only if the sandbox is broken."""

    @abstractmethod
    async def close(self) -> None:
        """End its processes, and forget its state."""


def new_interpreter(sandbox: Sandbox) -> Interpreter:
    return _Live(sandbox) if isinstance(sandbox, BubblewrapSandbox) else _Replayed(sandbox)


class _Live(Interpreter):
    def __init__(self, sandbox: BubblewrapSandbox) -> None:
        self._sandbox = sandbox
        self._stack = AsyncExitStack()
        self._jail: Jail | None = None

    async def run(self, code: str, timeout: float) -> Cell:
        async with self._sandbox.slots:
            cell = None
            try:
                cell = await self._run(code, timeout)
                return cell
            finally:
                if cell is None or cell.has_lost_state:
                    await self.close()

    async def close(self) -> None:
        self._jail = None
        await self._stack.aclose()

    async def _run(self, code: str, timeout: float) -> Cell:
        if self._jail is None:
            start = self._sandbox.start(f"from {_CELLS} import serve\nserve()", [module_of(_CELLS)])
            self._jail = await self._stack.enter_async_context(start)
        jail, mark = self._jail, secrets.token_hex(16)
        jail.send_to_all(signal.SIGCONT)
        jail.stdin.write(f"{(code, timeout, mark)!a}\n".encode())
        text = await jail.within(timeout + _GRACE_SECONDS, self._read(jail, mark.encode()))
        output, has_ended, ending = text.partition(mark)
        if not has_ended or jail.limit:
            await jail.within(_GRACE_SECONDS, jail.exit_code())
            return Cell(output, jail.limit, has_lost_state=True)
        jail.send_to_all(signal.SIGSTOP)
        return Cell(output, "time" if ending.startswith(_TIMED_OUT) else None)

    async def _read(self, jail: Jail, mark: bytes) -> str:
        data, most = bytearray(), self._sandbox.settings.max_output_mb * MB
        while chunk := await jail.stdout.read(MB):
            data += chunk
            if len(data) > most:
                jail.kill("output")
                break
            if mark in data[-len(chunk) - len(mark) :]:  # its line is written in one piece
                break
        return data[:most].decode(errors="replace")


class _Replayed(Interpreter):
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._earlier: list[str] = []
        self._seed = secrets.randbits(64)  # so that `random` draws again what it drew before

    async def run(self, code: str, timeout: float) -> Cell:
        mark = secrets.token_hex(16)
        result = await self._sandbox.run(
            f"from {_CELLS} import replay\nreplay()",
            timeout=timeout * (len(self._earlier) + 1) + _GRACE_SECONDS,
            stdin=ascii((self._seed, self._earlier, code, timeout, mark)),
            modules=[module_of(_CELLS)],
        )
        output, has_ended, ending = result.stdout.partition(mark)
        if not has_ended:
            await self.close()
            return Cell(output, result.limit, has_lost_state=True)
        if ending.startswith(_TIMED_OUT):
            return Cell(output, "time")
        self._earlier.append(code)
        return Cell(output)

    async def close(self) -> None:
        self._earlier = []

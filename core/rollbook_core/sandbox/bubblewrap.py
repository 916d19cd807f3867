"""The local sandbox: each run is a new Python in namespaces of its own, made by bubblewrap.

The kernel limits each process's memory, their number and the size of `/tmp`. This side limits time,
output and the sum of their memory. The kernel counts no processes for root, so root's sandbox has a
second user, `nobody`, which the script becomes.
"""

import asyncio
import ctypes
import marshal
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType
from typing import TypeVar

import psutil

from rollbook_core.parsing import load_json
from rollbook_core.sandbox.base import MB, Limit, Module, Result, Sandbox, SandboxError, module_of
from rollbook_core.sandbox.mounts import ENVIRONMENT, PYTHON, mount_arguments
from rollbook_core.sandbox.seccomp import seccomp_filter
from rollbook_core.sandbox.settings import SandboxSettings

T = TypeVar("T")
_NOBODY = 65534
_START_SECONDS = 60
_WATCH_SECONDS = 0.1
_SUPERVISOR = "rollbook_core.sandbox.inside.supervisor"
_PIDFD_OPEN = 434  # the system call, which some builds of Python do not offer
# The supervisor watches the host, in place of --die-with-parent. With that, a host that is killed
# during a start takes bubblewrap along, whose child then waits for it for ever.
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--hostname", "sandbox", "--cap-drop", "ALL"),
    *("--new-session", "--as-pid-1"),
)
_ELSEWHERE = "Or set sandbox.url to a SandboxFusion server."
_NEEDS = (
    "It needs bubblewrap 0.7 and Linux 5.14 or newer, and the right to make user namespaces. In "
    "Docker, add `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`. On Ubuntu "
    f"24.04, give bwrap an AppArmor profile that allows `userns`. {_ELSEWHERE}"
)
_COUNT_PROCESSES = """
import os, time
count = 1
try:
    while count <= 4:
        if not os.fork():
            time.sleep(60)
        count += 1
except BlockingIOError:
    pass
print(count)
"""


class BubblewrapSandbox(Sandbox):
    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings, os.cpu_count() or 1)
        self._running: set[Jail] = set()

    async def run(
        self, code: str, *, timeout: float, stdin: str = "", modules: Sequence[Module] = ()
    ) -> Result:
        most = self.settings.max_output_mb * MB
        async with self.slots, self.start(code, modules) as jail:
            jail.stdin.write(stdin.encode(errors="replace"))
            jail.stdin.close()
            outputs = asyncio.gather(jail.read(jail.stdout, most), jail.read(jail.stderr, most))
            stdout, stderr = await jail.within(timeout, outputs)
            return Result(stdout, stderr, await jail.exit_code(), jail.limit)

    @asynccontextmanager
    async def start(self, code: str, modules: Sequence[Module] = ()) -> AsyncIterator["Jail"]:
        """Start a script to talk to. When the block ends, all of its processes are gone."""
        jail = Jail(self.settings)
        self._running.add(jail)
        try:
            await jail.open(self._command, code, modules)
            yield jail
        finally:
            await jail.close()
            self._running.discard(jail)

    async def check(self) -> str:
        few = self.settings.model_copy(update={"max_processes": 4})
        async with BubblewrapSandbox(few) as sandbox:
            result = await sandbox.run(_COUNT_PROCESSES, timeout=_START_SECONDS)
        if result.stdout.strip() != "4":
            cause = _last_line(result.stderr) or "its limit on processes does not hold"
            raise SandboxError(f"The sandbox cannot isolate code here: {cause}. {_NEEDS}")
        return "bubblewrap isolates code on this machine."

    async def close(self) -> None:
        await asyncio.gather(*(jail.close() for jail in self._running))

    @cached_property
    def _command(self) -> list[str]:
        if sys.platform != "linux":
            raise SandboxError(
                f"A model's code runs only in a sandbox, which needs Linux. {_ELSEWHERE}"
            )
        if (program := shutil.which("bwrap")) is None:
            raise SandboxError(
                "A model's code runs only in a sandbox, and bubblewrap is not installed. Run "
                f"`apt-get install bubblewrap` or `dnf install bubblewrap`. {_ELSEWHERE}"
            )
        variables = [part for pair in ENVIRONMENT.items() for part in ("--setenv", *pair)]
        return [program, *_ISOLATION, *variables, *mount_arguments(self.settings)]


class Jail:
    """The processes of one run."""

    stdin: asyncio.WriteTransport

    def __init__(self, settings: SandboxSettings) -> None:
        self.limit: Limit | None = None  # the one at which it was killed
        self._settings = settings
        self.stdout, self.stderr = asyncio.StreamReader(), asyncio.StreamReader()
        self._connections = ExitStack()
        self._bwrap: subprocess.Popen[bytes] | None = None
        self._supervisor: psutil.Process | None = None
        self._watch: asyncio.Task[None] | None = None
        self._status = b""

    async def open(self, command: list[str], code: str, modules: Sequence[Module]) -> None:
        try:
            async with asyncio.timeout(_START_SECONDS):
                await self._launch(command, code, modules)
        except (OSError, ValueError, psutil.Error) as error:  # TimeoutError is an OSError
            cause = str(error) or f"nothing happened in {_START_SECONDS} s"
            if self._bwrap:
                self.kill()
                cause = _last_line(await self.read(self.stderr, MB)) or cause
            raise SandboxError(f"The sandbox did not start: {cause}. {_NEEDS}") from None
        self._watch = asyncio.create_task(self._watch_memory())

    async def within(self, seconds: float, work: Awaitable[T]) -> T:
        """Wait for work that ends when the processes do, and kill them if it takes too long."""
        timer = asyncio.get_running_loop().call_later(seconds, self.kill, "time")
        try:
            return await work
        finally:
            timer.cancel()

    async def read(self, stream: asyncio.StreamReader, most: int) -> str:
        """Read to the end, which more than `most` bytes bring about."""
        data = bytearray()
        while chunk := await stream.read(MB):
            data += chunk[: most + 1 - len(data)]
            if len(data) > most:
                self.kill("output")
        return data[:most].decode(errors="replace")

    async def exit_code(self) -> int | None:
        """Call this once the output has ended."""
        if self.limit:
            return None
        self._status += await _receive(self._control)
        if not (code := self._status.removeprefix(b"started\n")):
            raise SandboxError("The sandbox was killed from outside, perhaps for lack of memory.")
        return int(code)

    def kill(self, limit: Limit | None = None) -> None:
        self.limit = self.limit or limit
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if self._supervisor:
                self._supervisor.kill()  # bubblewrap then waits until all the others are gone
            if not self._status and self._bwrap and self._bwrap.poll() is None:
                os.killpg(self._bwrap.pid, signal.SIGKILL)  # it may still be waiting for us

    def send_to_all(self, number: signal.Signals) -> None:
        reached: set[int] = set()
        for _ in range(self._settings.max_processes):  # one may have forked meanwhile
            if not (new := set(self._processes()) - reached):
                break
            reached |= new
            for pid in new:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    async def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        self.kill()
        self._connections.close()
        while self._bwrap and self._bwrap.poll() is None:
            await asyncio.sleep(0.001)

    async def _launch(self, command: list[str], code: str, modules: Sequence[Module]) -> None:
        user = _NOBODY if _is_root_with_other_users() else None
        with ExitStack() as theirs:
            fds: list[int] = []

            def connect() -> tuple[socket.socket, str]:
                near, far = socket.socketpair()
                self._connections.enter_context(near).setblocking(False)
                fds.append(theirs.enter_context(far).fileno())
                return near, str(fds[-1])

            self._control = connect()[0]
            fds.append(_handle_of(os.getpid()))
            (rules, rules_fd), (info, info_fd) = connect(), connect()
            fds.append(info.fileno())  # so that bubblewrap can write to it even if we are gone
            rules.sendall(seccomp_filter())
            rules.shutdown(socket.SHUT_WR)
            options = ["--seccomp", rules_fd, "--info-fd", info_fd]
            if user:
                gate, gate_fd = connect()
                options += ["--userns-block-fd", gate_fd]
                options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            python = [PYTHON, "-SsBP", "-c", module_of(_SUPERVISOR).source, *map(str, fds)]
            await self._spawn([*command, *options, *python], fds)
        pid = load_json((await _receive(info, until=b"}")).decode())["child-pid"]
        self._supervisor = psutil.Process(pid)
        if user:
            for table, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
                Path(f"/proc/{pid}/{table}").write_text(f"0 {own} 1\n{user} {user} 1\n")
            gate.sendall(b"go")
        with suppress(OSError):  # if the machine runs out of memory, these are to go first
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
        await self._send_script(user, code, modules)

    async def _spawn(self, command: list[str], fds: list[int]) -> None:
        """Not by asyncio: cancelled, it would kill bubblewrap and leave its child waiting."""
        loop, pipe, keep = asyncio.get_running_loop(), subprocess.PIPE, self._connections
        self._bwrap = bwrap = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            pass_fds=fds,
            env={},
            start_new_session=True,  # or Ctrl-C would fail the runs in flight
        )
        for reader, source in ((self.stdout, bwrap.stdout), (self.stderr, bwrap.stderr)):
            protocol = partial(asyncio.StreamReaderProtocol, reader)
            keep.callback((await loop.connect_read_pipe(protocol, source))[0].close)
        self.stdin = (await loop.connect_write_pipe(asyncio.Protocol, bwrap.stdin))[0]
        keep.callback(self.stdin.close)

    async def _send_script(self, user: int | None, code: str, modules: Sequence[Module]) -> None:
        # Without a second user, the supervisor is counted too.
        processes = self._settings.max_processes + (user is None)
        limits = (user, self._settings.max_memory_mb * MB, processes)
        compiled = [(module.name, _compiled(module)) for module in modules]
        script = marshal.dumps((limits, compiled, code))
        await asyncio.get_running_loop().sock_sendall(self._control, script)
        self._control.shutdown(socket.SHUT_WR)
        self._status = await _receive(self._control, until=b"\n")
        if not self._status.startswith(b"started\n"):
            raise OSError("Python ended at once")

    async def _watch_memory(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if sum(map(_resident_bytes, self._processes())) > self._settings.max_memory_mb * MB:
                self.kill("memory")

    def _processes(self) -> list[int]:
        """Return all but the supervisor. psutil would read every process of the machine."""
        if not (self._supervisor and self._supervisor.is_running()):
            return []
        found = [self._supervisor.pid]
        for pid in found:
            with suppress(OSError):  # it has just ended
                for thread in os.listdir(f"/proc/{pid}/task"):
                    with open(f"/proc/{pid}/task/{thread}/children") as children:
                        found += map(int, children.read().split())
        return found[1:]


async def _receive(source: socket.socket, until: bytes | None = None) -> bytes:
    data, loop = b"", asyncio.get_running_loop()
    while not (until and until in data) and (chunk := await loop.sock_recv(source, 4096)):
        data += chunk
    return data


def _resident_bytes(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/statm") as pages:
            return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except (OSError, IndexError):
        return 0


@cache
def _handle_of(pid: int) -> int:
    """Return a descriptor that becomes readable when the process ends."""
    if (fd := ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_OPEN, pid, 0)) < 0:
        raise OSError(f"pidfd_open failed: {os.strerror(ctypes.get_errno())}")
    return int(fd)


@cache
def _is_root_with_other_users() -> bool:
    """The root of a rootless container may be its only user. The kernel does count that one."""
    ranges = (
        map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines()
    )
    return os.geteuid() == 0 and any(first <= _NOBODY < first + size for first, _, size in ranges)


@cache
def _compiled(module: Module) -> CodeType:
    return compile(module.source, f"<{module.name}>", "exec", dont_inherit=True, optimize=0)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].rstrip(".")[:300]

"""Starting the solution's processes, none of which has ever held the tests.

A fork has a copy of all its parent's memory. So the checker forks a launcher before it reads the
tests, and the launcher forks each solution. No descriptor is sent between them: the kernel limits
those in flight for each user, and so for all sandboxes together.
"""

from __future__ import annotations

import _socket
import os
import resource

from rollbook_rewarder.unit_tests.inside.peer import Lost
from rollbook_rewarder.unit_tests.inside.solution import serve

_KILL = 9
_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS, _CAPABILITIES_VERSION = 4, 38, 0x20080522


class Launcher:
    """It runs one solution at a time."""

    def __init__(self, is_on_a_server: bool, cpu_seconds: int) -> None:
        if is_on_a_server:
            _call_libc("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)  # no ptrace, and no /proc/PID/mem
        self._control, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        self._pid: int | None = None
        if os.fork() == 0:
            self._control.close()
            if is_on_a_server:
                _drop_privileges(cpu_seconds)
            _launch(theirs)
        theirs.close()

    def check(self) -> None:
        if self._control.recv(32) != b"ready":
            raise OSError("the process that starts solutions has ended")

    def start(self, stdin: str, stdout: str) -> int:
        """Return a socket to a new process, which has these files open and waits for its code."""
        listener, address = _socket.socket(_socket.AF_UNIX), os.urandom(16).hex()
        try:
            listener.bind(f"\0{address}")
            listener.listen()
            self._control.send(f"{address} {stdin} {stdout}".encode())
            self._pid = self._number()
            return int(listener._accept()[0])  # type: ignore[attr-defined]
        finally:
            listener.close()

    def wait(self) -> int:
        code = self._number()
        self._pid = None
        return code

    def stop(self) -> None:
        if self._pid is not None:
            self.kill()
            self.wait()

    def kill(self) -> None:
        if self._pid is not None:
            _kill(self._pid)

    def _number(self) -> int:
        if not (text := self._control.recv(32)):
            raise Lost("it ended the process that starts it")
        return int(text)


def _launch(control: _socket.socket) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(nothing, fd)
    control.send(b"ready")
    while request := control.recv(256):
        address, input_path, output_path = request.decode().split()
        connection = _socket.socket(_socket.AF_UNIX)
        connection.connect(f"\0{address}")
        fds = os.open(input_path, os.O_RDWR), os.open(output_path, os.O_RDWR), connection.detach()
        stdin, stdout, socket = fds
        if (pid := os.fork()) == 0:
            control.close()
            os.setpgid(0, 0)
            os.dup2(stdin, 0)
            os.dup2(stdout, 1)
            serve(socket)
        for fd in fds:
            os.close(fd)
        control.send(b"%d" % pid)
        status = os.waitpid(pid, 0)[1]
        _kill(-pid)  # its children
        control.send(b"%d" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def _kill(pid: int) -> None:
    try:  # noqa: SIM105 - contextlib is slow to import
        os.kill(pid, _KILL)
    except OSError:
        pass


def _drop_privileges(cpu_seconds: int) -> None:
    """A server may run all of this as root, which could read the checker's memory after all."""
    import ctypes

    _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    header = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0)
    _call_libc("capset", header, (ctypes.c_uint32 * 6)())
    # The server's limit on memory is one that a process may raise, and it misses orphans.
    memory = resource.getrlimit(resource.RLIMIT_AS)[0]
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    if resource.getrlimit(resource.RLIMIT_CPU)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))


def _call_libc(name: str, *arguments: object) -> None:
    import ctypes

    wide = [ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*wide) != 0:
        raise OSError(ctypes.get_errno(), f"{name} failed")

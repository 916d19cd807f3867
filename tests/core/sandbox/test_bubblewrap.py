"""Each limit of the local sandbox, tried on files, listeners and processes that the test made."""

import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

import rollbook_core
from rollbook_core.sandbox import SandboxError, SandboxSettings, open_sandbox
from tests.support.sandboxes import needs_bubblewrap, processes_below

pytestmark = needs_bubblewrap

ATTEMPT = """
def attempt(action, *arguments):
    try:
        action(*arguments)
    except (OSError, ImportError, MemoryError):
        return "refused"
    return "done"
"""
FORK_ALL = """
import os, time
count = 1
while count < 50 and attempt(lambda: os.fork() or time.sleep(600)) == "done":
    count += 1
print(count)
"""
DAEMON = "import os, time\nif not os.fork():\n    os.setsid()\n    time.sleep(600)\n"


def run(code, timeout=60, stdin="", **settings):
    async def main():
        async with open_sandbox(SandboxSettings(**settings)) as sandbox:
            return await sandbox.run(ATTEMPT + dedent(code), timeout=timeout, stdin=stdin)

    return asyncio.run(main())


def printed(code, **settings):
    result = run(code, **settings)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout.split()


def test_a_script_has_its_streams_and_its_exit_code():
    result = run("import sys; print(input()[::-1]); sys.stderr.write('é'); exit(3)", stdin="añb\n")
    assert (result.stdout, result.stderr, result.exit_code, result.limit) == ("bña\n", "é", 3, None)


def test_code_reaches_no_listener(tmp_path):
    name = f"\0rollbook-test-{os.getpid()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(name)
        unix.listen()
        code = f"""
            import socket
            print(attempt(socket.create_connection, {tcp.getsockname()!r}))
            print(attempt(socket.socket(socket.AF_UNIX).connect, {name!r}))
        """
        assert printed(code) == ["refused"] * 2


def test_code_sees_no_file_variable_or_descriptor_of_the_host(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("x")
    secret.chmod(0o666)
    monkeypatch.setenv("MADE_UP_TOKEN", "x")
    places = [str(secret), rollbook_core.__file__, sys.prefix + "/pyvenv.cfg", "/etc", "/proc"]
    with open(secret) as held:
        os.set_inheritable(held.fileno(), True)
        code = f"""
            import glob, os
            print(any(map(os.path.exists, {places!r})), "MADE_UP_TOKEN" in os.environ)
            print(any(attempt(os.fstat, fd) == "done" for fd in range(3, 256)))
            print(bool(glob.glob("/python/lib*/python*/*-packages/*")))
            print(*(attempt(__import__, name) for name in ("rollbook_core", "pytest")))
            print(*(attempt(open, folder + "/new", "w") for folder in ("", "/dev", "/python/lib")))
        """
        assert printed(code) == ["False"] * 4 + ["refused"] * 5


def test_files_last_one_run_and_fit_the_disk_limit():
    code = """
        import os
        print(os.listdir())
        for name in "abc":
            print(attempt(lambda: open(name, "wb").write(bytes(2**20))))
    """
    for _ in range(2):
        assert printed(code, max_disk_mb=2) == ["[]", "done", "done", "refused"]


def test_listed_packages_can_be_imported_with_what_they_require():
    code = "import jinja2, markupsafe; print(attempt(__import__, 'numpy'))"
    assert printed(code, packages=["jinja2"]) == ["refused"]
    with pytest.raises(SandboxError, match="'no-such-package' is not installed"):
        run("", packages=["no-such-package"])


@pytest.mark.parametrize("code", ["while True: pass", "import time; time.sleep(600)"])
def test_time_is_limited(code):
    assert (result := run(code, timeout=0.1)).limit == "time"
    assert result.exit_code is None


@pytest.mark.parametrize("stream", [1, 2])
def test_output_is_limited(stream):
    result = run(f"import os\nwhile True: os.write({stream}, b'x' * 9999)", max_output_mb=1)
    assert (result.limit, len(result.stdout + result.stderr)) == ("output", 2**20)


def test_memory_is_limited_in_every_form():
    code = """
        import mmap, os, resource
        print(attempt(bytearray, 2**20), attempt(bytearray, 2**27))
        print(attempt(os.memfd_create, "x"), attempt(mmap.mmap, -1, 4096))
        print(resource.getrlimit(resource.RLIMIT_AS)[1] >> 20)
    """
    assert printed(code, max_memory_mb=100) == ["done", *["refused"] * 3, "100"]


def test_memory_is_limited_over_all_processes():
    code = "import os, time; os.fork(); os.fork(); held = b'x' * 2**25; time.sleep(600)"
    assert run(code, max_memory_mb=100).limit == "memory"


def test_processes_are_limited():
    assert printed(FORK_ALL, max_processes=5) == ["5"]


@pytest.mark.skipif(os.geteuid() != 0, reason="the test above has run as an ordinary user")
def test_processes_are_limited_for_an_ordinary_user_too():
    # That user must be able to reach this Python, which may be in root's home.
    needed = [Path(each) for each in (sys.base_prefix, sys.prefix, rollbook_core.__path__[0])]
    command = ["bwrap", "--dev-bind", "/", "/"]
    above = sorted({folder for path in needed for folder in path.parents})
    for closed in (folder for folder in above if not folder.stat().st_mode & 1):
        command += ["--tmpfs", closed]
        command += [x for folder in above if closed in folder.parents for x in ("--dir", folder)]
        command += [x for p in needed if closed in p.parents for x in ("--ro-bind", p, p)]
    script = f"""
import asyncio, os
from rollbook_core.sandbox import SandboxSettings, open_sandbox
sandbox = open_sandbox(SandboxSettings(max_processes=5))
os.setgroups([]); os.setgid(54321); os.setuid(54321)
result = asyncio.run(sandbox.run({ATTEMPT + FORK_ALL + "print(os.getuid())"!r}, timeout=60))
print(result.stdout, result.stderr)
"""
    done = subprocess.run([*command, sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["5", "54321"], done.stderr


def test_a_process_cannot_inspect_another_or_gain_privileges():
    code = """
        import ctypes, os, resource, signal, time
        libc = ctypes.CDLL(None)
        child = os.fork() or time.sleep(600)
        print(libc.ptrace(16, child, 0, 0), libc.unshare(0x10000000))
        print(attempt(resource.prlimit, child, resource.RLIMIT_CPU, (0, 0)), attempt(os.setuid, 0))
        for number in (signal.SIGINT, signal.SIGKILL):
            attempt(os.kill, 1, number)  # the sandbox's own first process
    """
    assert printed(code) == ["-1", "-1", "refused", "refused"]


def test_descriptors_cannot_be_sent():
    code = """
        import ctypes, socket
        near, far = socket.socketpair()
        print(attempt(socket.send_fds, near, [b"x"], [0]))
        print(ctypes.CDLL(None).sendmmsg(near.fileno(), None, 0, 0))
    """
    assert printed(code) == ["refused", "-1"]


@pytest.mark.parametrize("ending", ["exit", "cancel"])
def test_nothing_outlives_its_call(ending):
    async def main():
        before = processes_below()
        sandbox = open_sandbox(SandboxSettings())
        started = asyncio.get_running_loop().create_future()

        async def call():
            async with sandbox.start(DAEMON + "print(flush=True); input()") as jail:
                await jail.stdout.readline()
                started.set_result(processes_below() - before)
                if ending == "exit":
                    jail.stdin.write(b"\n")
                await jail.stdout.read()

        task = asyncio.create_task(call())
        processes = await started
        if ending == "cancel":
            task.cancel()
        await asyncio.wait([task])
        return processes

    assert len(processes := asyncio.run(main())) == 4
    assert not any(each.is_running() for each in processes)


def test_nothing_outlives_a_parent_that_is_killed():
    """One run is under way, and another is caught as it starts."""
    code = DAEMON + "print(flush=True); time.sleep(600)"
    script = f"""
import asyncio, time
from rollbook_core.sandbox import SandboxSettings, bubblewrap, open_sandbox
def stall(_):
    print(flush=True)
    time.sleep(600)
async def main():
    sandbox = open_sandbox(SandboxSettings())
    async with sandbox.start({code!r}) as jail:
        await jail.stdout.readline()
        bubblewrap.load_json = stall
        await sandbox.run("", timeout=600)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        processes = processes_below(parent.pid)
        parent.kill()
    assert len(processes) == 6
    for _ in range(600):
        if not (processes := [each for each in processes if _is_alive(each)]):
            break
        psutil.wait_procs(processes, 0.05)
    assert not processes


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_sandbox_that_is_killed_from_outside_is_an_error_and_no_result():
    async def main():
        before = processes_below()
        async with open_sandbox(SandboxSettings()).start("input()") as jail:
            _, first, _ = sorted(processes_below() - before, key=lambda each: len(each.parents()))
            first.kill()
            await jail.stdout.read()
            await jail.exit_code()

    with pytest.raises(SandboxError, match="killed from outside"):
        asyncio.run(main())


def test_without_a_working_bubblewrap_nothing_runs(tmp_path, monkeypatch):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="apt-get install bubblewrap"):
        run(code)
    (fake := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    fake.chmod(0o755)
    with pytest.raises(SandboxError, match=r"bwrap: No permissions.*user namespaces"):
        run(code)
    assert not (tmp_path / "ran").exists()

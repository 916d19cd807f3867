"""Process 1 of a bubblewrap sandbox. It starts the script under its limits, and waits for it.

When this process ends, the kernel kills all others in the sandbox, and none of them can end it.
It ends when the script does, or the host's process.

It tells the host that the script has started, and later how it ended, on a socket that the script
does not inherit. So a broken sandbox cannot be mistaken for a failed script, nor the reverse.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes 3 ms to import
import builtins
import gc
import marshal
import os
import resource
import select
import sys

_MAX_OPEN_FILES = 256  # which also bounds the memory in pipes and sockets
_STACK_BYTES = 64 * 2**20  # for deep recursion


def supervise(control: int, host: int, script: int) -> None:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    events = select.poll()
    for fd in (host, woken):
        events.register(fd, select.POLLIN)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)  # orphans come here too
        if pid == script:
            os.write(control, b"%d\n" % os.waitstatus_to_exitcode(status))
            os._exit(0)
        if pid == 0:
            if host in dict(events.poll()):
                os._exit(1)
            os.read(woken, 4096)


def restrict(user: int | None, memory: int, processes: int) -> None:
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for kind, most in (
        (resource.RLIMIT_AS, memory),
        (resource.RLIMIT_NPROC, processes),
        (resource.RLIMIT_NOFILE, _MAX_OPEN_FILES),
        (resource.RLIMIT_STACK, _STACK_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(kind)[1]
        limit = most if hard == resource.RLIM_INFINITY else min(most, hard)
        # Programs often ask for a larger stack, which the limit on memory bounds anyway.
        resource.setrlimit(kind, (limit, hard if kind == resource.RLIMIT_STACK else limit))


def main() -> None:
    control, host, *others = map(int, sys.argv[1:])
    del sys.argv[1:]
    for fd in others:
        os.closerange(fd, fd + 1)  # unless bubblewrap has closed it
    with open(control, "rb", closefd=False) as message:
        limits, modules, source = marshal.loads(message.read())
    gc.freeze()  # or each fork would copy the pages that a collection touches
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # process 1 gets only signals that it handles
    if script := os.fork():
        supervise(control, host, script)
    os.close(host)
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    restrict(*limits)
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # which `site` would have added
    for name, code in modules:
        sys.modules[name] = module = type(sys)(name)
        exec(code, vars(module))
    os.write(control, b"started\n")
    os.close(control)
    sys.modules["__main__"] = module = type(sys)("__main__")
    exec(compile(source, "<code>", "exec"), vars(module))


if __name__ == "__main__":
    main()

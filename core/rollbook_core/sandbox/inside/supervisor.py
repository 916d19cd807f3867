"""Process 1 of a bubblewrap sandbox. It starts the script under its limits, and waits for it.

When this process ends, the kernel kills all others in the sandbox, and none of them can signal it.
It tells the host that the script has started, and later how it ended, on a socket that the script
does not inherit. So a broken sandbox cannot be mistaken for a failed script, nor the reverse.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes 3 ms to import
import marshal
import os
import resource
import site
import sys

_MAX_OPEN_FILES = 256  # which also bounds the memory in pipes and sockets
_STACK_BYTES = 64 * 2**20  # for deep recursion


def supervise(control: int, script: int) -> None:
    while (ended := os.wait())[0] != script:
        pass  # an orphan
    os.write(control, b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)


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
        resource.setrlimit(kind, (limit, limit))


def main() -> None:
    control = int(sys.argv.pop())
    os.closerange(3, control)
    os.closerange(control + 1, 2**20)
    with open(control, "rb", closefd=False) as host:
        limits, modules, source = marshal.loads(host.read())
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # process 1 gets only signals that it handles
    if script := os.fork():
        supervise(control, script)
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    restrict(*limits)
    site.setquit()
    for name, code in modules:
        sys.modules[name] = module = type(sys)(name)
        exec(code, vars(module))
    os.write(control, b"started\n")  # which fails if the host died before we could die with it
    os.close(control)
    sys.modules["__main__"] = module = type(sys)("__main__")
    exec(compile(source, "<code>", "exec"), vars(module))


if __name__ == "__main__":
    main()

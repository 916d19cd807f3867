"""Running Python that nobody has read, away from this machine's network, files and secrets.

`open_sandbox` is the way in, and `base` has the interface. `bubblewrap` isolates each run on this
machine: `mounts` chooses the files that it sees, `seccomp` the system calls that it may not make,
and `inside/supervisor.py` is its first process. `fusion` sends runs to a SandboxFusion server
instead. `interpreter` keeps variables from one piece of code to the next, on either.
"""

from rollbook_core.sandbox.base import MB, Module, Result, Sandbox, SandboxError, module_of
from rollbook_core.sandbox.settings import SandboxSettings

__all__ = [
    "MB",
    "Module",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxSettings",
    "module_of",
    "open_sandbox",
]


def open_sandbox(settings: SandboxSettings) -> Sandbox:
    """Nothing is started or tried until the first run. Use it on one event loop, and close it."""
    if settings.url:
        from rollbook_core.sandbox.fusion import FusionSandbox

        return FusionSandbox(settings)
    from rollbook_core.sandbox.bubblewrap import BubblewrapSandbox

    return BubblewrapSandbox(settings)

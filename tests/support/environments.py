"""The packages that scripts/install-environments puts in environments of their own."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "FASTMCP_CHECK_FOR_UPDATES": "off", "NO_PROXY": "127.0.0.1"}


def python_with(package):
    if not list((ROOT / ".tools" / package).glob(".built-*")):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{package} is missing; scripts/install-environments installs it")
    return ROOT / ".tools" / package / "bin" / "python"


@contextmanager
def started(command, **options):
    environment = os.environ | NO_TELEMETRY | options.pop("env", {})
    environment.pop("PYTHONPATH", None)
    with subprocess.Popen(command, env=environment, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def openenv_servers():
    """Yield their URL. Connections wait in the socket's queue until they have started."""
    program = [python_with("openenv"), "-P", Path(__file__).with_name("openenv_server.py")]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        descriptor, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        with started([*program, str(descriptor)], pass_fds=[descriptor]):
            listener.close()
            yield url

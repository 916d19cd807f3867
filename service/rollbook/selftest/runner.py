"""Running checks in other processes, so that one that crashes or hangs harms no other.

Importing torch takes longer than most checks, so processes are kept from one check to the next.
After any failure they are replaced, as their CUDA context or their process group may be spoilt.
They are never forked: a library may start CUDA as it is imported, and a fork cannot use it then.
"""

import os
import signal
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

from rollbook.selftest.catalogue import Check, Result, title_of
from rollbook_core.errors import ConfigError

_SHARE_OF_ONE_CHECK = 0.5  # of the whole time, after which a check is taken to hang
_SECONDS_TO_CLOSE = 10
_LOG_LINES = 60
_OUT_OF_TIME = "the time ran out: name it, or raise --minutes"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ON_THIS_MACHINE = {
    "RAY_ADDRESS": "local",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
}
# Unset, each of these is under HOME or TMPDIR.
_CACHES = (
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HF_HOME", "CUDA_CACHE_PATH", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_HOME", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT"),
    *("VLLM_CONFIG_ROOT", "FLASHINFER_WORKSPACE_BASE"),
)


def run_checks(checks: Sequence[Check], seconds: float) -> Generator[Result, None, None]:
    """Yield a result for each check. The first must be one that runs anywhere."""
    if missing := [name for name in ("torch", "transformers", "peft") if not find_spec(name)]:
        raise ConfigError(f"The self-test needs {missing[0]}, which is not installed.")
    deadline, patience = time.monotonic() + seconds, seconds * _SHARE_OF_ONE_CHECK
    workers, gpus = None, 0
    with tempfile.TemporaryDirectory(prefix="rb-", ignore_cleanup_errors=True) as scratch:
        try:
            for check in checks:
                began = time.monotonic()
                if reason := _why_not(check, gpus, deadline - began):
                    yield Result(check.name, "not tried", note=reason)
                    continue
                if workers and workers.ranks != check.ranks:
                    workers.close()
                    workers = None
                workers = workers or _Workers(check.ranks, gpus, Path(scratch))
                result = workers.run(check, min(patience, deadline - began))
                gpus = max(gpus, workers.gpus)
                if result is None or result.status == "failed":
                    if result is None and patience <= deadline - began:
                        note = f"it did not end in {patience:.0f} s"
                        result = Result(check.name, "failed", note=note, log=workers.stacks())
                        deadline += patience  # which the other checks are not to lose
                    workers.close(interrupt=True)
                    workers = None
                result = result or Result(check.name, "not tried", note=_OUT_OF_TIME)
                yield replace(result, seconds=round(time.monotonic() - began, 2))
        finally:
            if workers:
                workers.close(interrupt=sys.exception() is not None)


def _why_not(check: Check, gpus: int, seconds_left: float) -> str | None:
    if missing := [name for name in check.packages if not find_spec(name)]:
        return f"{title_of(missing[0])} is not installed"
    if check.needs_gpu and not gpus:
        return "no GPU"
    return _OUT_OF_TIME if seconds_left <= 0 else None


class _Workers:
    """One process, or the ranks of a process group. Each runs every check that it is sent."""

    def __init__(self, ranks: int, gpus: int, scratch: Path) -> None:
        self.ranks, self.gpus = ranks, 0
        self._folder = Path(tempfile.mkdtemp(prefix="", dir=scratch))
        self._log, self._log_start = self._folder / "log", 0
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        with self._log.open("ab") as log:
            for rank in range(max(ranks, 1)):
                ours, theirs = Pipe()
                numbers = [rank, ranks, theirs.fileno()]
                process = subprocess.Popen(
                    [sys.executable, "-m", f"{__package__}.worker", *map(str, numbers)],
                    stdin=subprocess.PIPE,  # which closes when this process ends, however it does
                    stdout=log,
                    stderr=log,
                    cwd=self._folder,
                    env=_environment(scratch) | _devices(rank, ranks, gpus),
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
                theirs.close()
                self._processes.append(process)
                self._pipes.append(ours)

    def run(self, check: Check, seconds: float) -> Result | None:
        """Return the first rank's result, or the first failure, or None if time runs out."""
        deadline, results = time.monotonic() + seconds, dict[int, Result]()
        self._log_start = self._log.stat().st_size
        for pipe in self._pipes:
            with suppress(OSError):  # a process that has died is noticed below
                pipe.send(check.name)
        while waiting := [rank for rank in range(len(self._pipes)) if rank not in results]:
            if time.monotonic() > deadline:
                return None
            wait([self._pipes[rank] for rank in waiting], 0.2)
            for rank in waiting:
                if (result := self._receive(rank, check)) is None:
                    continue
                if result.status == "failed":
                    return replace(result, log=self._recent_log())
                results[rank] = result
        return results[0]

    def stacks(self) -> str:
        """Have each process log where it is, and return the log."""
        for process in self._processes:
            process.send_signal(signal.SIGUSR1)
        time.sleep(0.5)
        return self._recent_log()

    def close(self, *, interrupt: bool = False) -> None:
        """Give the processes a moment to clean up, and then kill them and all that they began."""
        import psutil  # which PEFT brings

        family = []
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            with suppress(psutil.Error):
                family += psutil.Process(process.pid).children(recursive=True)
            pipe.close()
            if interrupt:  # a rank may be waiting in a collective, and has nothing to clean up
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL if self.ranks else signal.SIGINT)
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_CLOSE)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # a driver that hangs can outlast even that
                process.communicate(timeout=_SECONDS_TO_CLOSE)
        for member in family:
            with suppress(psutil.Error):
                member.kill()

    def _receive(self, rank: int, check: Check) -> Result | None:
        pipe, process = self._pipes[rank], self._processes[rank]
        with suppress(EOFError, OSError):
            if pipe.poll():
                result, self.gpus = pipe.recv()
                assert isinstance(result, Result)
                return result
        if (status := process.poll()) is None:
            return None
        how = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        return Result(check.name, "failed", note=f"its process ended: {how}")

    def _recent_log(self) -> str:
        text = self._log.read_bytes()[self._log_start :].decode(errors="replace")
        return "\n".join(text.splitlines()[-_LOG_LINES:])


def _environment(scratch: Path) -> dict[str, str]:
    """The user's variables, less those that lead to their store, cluster or caches."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in _CACHES and not name.startswith("ROLLBOOK_")
    }
    if paths := kept.get("PYTHONPATH"):  # workers run in another directory
        kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    folders = {"HOME": str(scratch), "TMPDIR": str(scratch), "PYTHONUSERBASE": site.getuserbase()}
    return kept | folders | _ON_THIS_MACHINE


def _devices(rank: int, ranks: int, gpus: int) -> dict[str, str]:
    """As under Ray, a rank sees one GPU. NCCL lets no two share one, so with too few, none."""
    if not ranks:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
    own = visible.split(",")[rank] if gpus >= ranks else ""
    return {"CUDA_VISIBLE_DEVICES": own, "OMP_NUM_THREADS": "1"}

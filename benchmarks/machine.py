"""Measuring this machine, and what a tree of processes takes of it."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_LOOK_SECONDS = 3  # a look walks the page tables, which takes time from what is measured


def matmul_rate(size: int = 2000) -> float:
    """Return the most float32 operations a second that torch's BLAS or oneDNN reaches."""
    import torch

    left, right = torch.randn(2, size, size)
    products = [lambda: left @ right]
    if torch.backends.mkldnn.is_available():
        linear = torch.ops.mkldnn._linear_pointwise
        products.append(lambda: linear(left, right, None, "none", [], ""))
    seconds = []
    for product in products * 8:
        began = time.perf_counter()
        product()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def family(pid: int) -> Iterator[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        yield from [root, *root.children(recursive=True)]


class PeakMemory:
    """The sum of each process's own peak, with shared pages counted once. Linux only."""

    def __init__(self, pid: int) -> None:
        self._pid, self._looked, self.bytes = pid, 0.0, 0

    def look(self) -> None:
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            self._looked = time.monotonic()
            self.bytes = max(self.bytes, sum(map(peak_bytes, family(self._pid))))


def peak_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error, OSError, IndexError):
        status, now = Path(f"/proc/{process.pid}/status").read_text(), process.memory_full_info()
        return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) - (now.rss - now.pss)
    return 0

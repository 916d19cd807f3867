"""Sharing a machine's cores between the workers that run models on its CPU.

Threads that outnumber cores slow every matrix product down, while fixed shares leave cores idle
whenever a worker waits. So each worker flags when it is computing, and takes its share of the
cores among those that are. The flags are a hint about speed: no result depends on them being
right.
"""

import mmap
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

# A worker between two pieces of work is still busy, and a dead one soon is not.
_GRACE_SECONDS = 0.05
_LONGEST_SECONDS = 60.0


class _BusyFlags:
    """Until when each worker is busy, in a small file that all of them map."""

    def __init__(self, path: Path, slot: int, slots: int, cores: int) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(descriptor, 8 * slots)
        self._memory = mmap.mmap(descriptor, 8 * slots)
        os.close(descriptor)
        self._slot, self._slots, self._cores = slot, slots, cores

    def flag(self, seconds: float) -> None:
        struct.pack_into("d", self._memory, 8 * self._slot, time.monotonic() + seconds)

    def share(self) -> int:
        now = time.monotonic()
        working = sum(until > now for until in struct.unpack(f"{self._slots}d", self._memory))
        return max(1, self._cores // max(1, working))


_flags: _BusyFlags | None = None


def share_cores(path: Path, slot: int, slots: int, cores: int) -> None:
    """Join the workers that share `cores` through the file at `path`."""
    global _flags
    _flags = _BusyFlags(path, slot, slots, cores)


@contextmanager
def busy() -> Iterator[None]:
    """Mark a piece of model work."""
    _rebalance()
    try:
        yield
    finally:
        if _flags is not None:
            _flags.flag(_GRACE_SECONDS)


def rebalance_between_layers(model: torch.nn.Module) -> None:
    """Let a long forward or backward pass follow changes in this worker's share."""

    def after_layer(_module: object, _inputs: object, output: object) -> None:
        _rebalance()
        if _flags is not None and isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(lambda _grad: _rebalance())

    for module in model.modules():
        if type(module).__name__ in (getattr(model, "_no_split_modules", None) or ()):
            module.register_forward_hook(after_layer)


def _rebalance() -> None:
    if _flags is not None:
        _flags.flag(_LONGEST_SECONDS)
        if (share := _flags.share()) != torch.get_num_threads():
            torch.set_num_threads(share)

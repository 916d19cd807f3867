"""What this machine offers, found without importing torch or Ray, which takes seconds."""

import os
import socket
import sys
from pathlib import Path

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's


def may_have_gpu() -> bool:
    return any(map(os.path.exists, _GPU_DRIVERS))


def has_bfloat16_units() -> bool:
    """Every CPU with AMX has this flag too."""
    return sys.platform == "linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def is_connected_to_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def joins_a_cluster() -> bool:
    return is_connected_to_ray() or running_cluster() is not None


def running_cluster() -> str | None:
    """Return RAY_ADDRESS, or the address that `ray start` left here if it still answers."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        address = Path(folder, "ray", "ray_current_cluster").read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except (OSError, ValueError):
        return None
    return address


def needs_no_ray() -> bool:
    """Whether plain processes can do all that Ray would. Only on Linux is it safe to fork them."""
    is_asked_for = bool(os.environ.get("RAY_ADDRESS")) or joins_a_cluster()
    return sys.platform == "linux" and not is_asked_for and not may_have_gpu()


def launcher_name() -> str:
    return os.environ.get("ROLLBOOK_LAUNCHER") or ("local" if needs_no_ray() else "ray")

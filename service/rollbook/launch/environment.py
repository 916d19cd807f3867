"""Environment variables that workers need before they start."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",  # or `ray start` reports that reporting is off
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_MALLOC = {
    "hugetlb": 1,
    "mmap_threshold": 32 << 20,  # the most that it may be
    "trim_threshold": 16 << 30,
    "arena_max": 1,  # a thread's own arena is trimmed whatever the threshold
}


def allocator_settings(*, keeps_memory: bool) -> dict[str, str]:
    """Spare a CPU's workers their page faults: use huge pages, and keep what a pass has freed.

    glibc reads these only as a program starts. The user's own come last, and so prevail.
    """
    wanted = [f"glibc.malloc.{key}={value}" for key, value in _MALLOC.items()]
    own = os.environ.get("GLIBC_TUNABLES")
    chosen = wanted if keeps_memory else wanted[:1]
    return {"GLIBC_TUNABLES": ":".join([*chosen, own] if own else chosen)}


def openmp_settings() -> dict[str, str]:
    """Have an idle thread sleep soon. By default it spins on a core that its partner may need.

    OpenMP reads this only as it is loaded. The user's own choice prevails.
    """
    is_chosen = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
    return {} if is_chosen else {"GOMP_SPINCOUNT": "2000"}


@contextmanager
def with_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the processes that start within the block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

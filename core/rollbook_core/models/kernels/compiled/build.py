"""Compiling the kernels for this machine, once. It takes a few seconds, and needs no torch."""

import ctypes
import hashlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from rollbook_core.cache import cache_folder

_FOLDER = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC")
_LONGEST_SECONDS = 120


@cache
def library() -> ctypes.CDLL | None:
    """Return the kernels, or say once why there are none."""
    if sys.platform != "linux":  # elsewhere, a second copy of OpenMP would clash with torch's
        return None
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    cached = cache_folder() / f"kernels-{_fingerprint(command)}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(cached))
    try:
        return _build(command, cached)
    except (OSError, subprocess.SubprocessError) as error:
        reason = "it failed" if isinstance(error, subprocess.SubprocessError) else str(error)
        text = "The CPU kernels are not compiled, so steps take longer. They need g++ (%s: %s)."
        logging.getLogger(__name__).warning(text, command[0], reason)
        return None


def _build(command: list[str], cached: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as scratch:
        built, sources = Path(scratch, cached.name), sorted(_FOLDER.glob("*.cpp"))
        subprocess.run(
            [*command, *sources, "-o", built],
            capture_output=True,
            check=True,
            timeout=_LONGEST_SECONDS,
        )
        # Workers may build at the same time, and a home may be read-only.
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copy(built, cached.with_name(Path(scratch).name))).replace(cached)
            built = cached
        return ctypes.CDLL(str(built))


def _fingerprint(command: list[str]) -> str:
    """A home may be shared by machines whose CPUs have other instructions."""
    features = re.findall(r"^(?:flags|Features)\b.*", Path("/proc/cpuinfo").read_text(), re.M)
    sources = [file.read_text() for file in sorted([*_FOLDER.glob("*.cpp"), *_FOLDER.glob("*.h")])]
    return hashlib.sha256(repr([command, features[:1], sources]).encode()).hexdigest()[:16]

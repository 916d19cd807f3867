"""The files that sandboxed code sees: Python, shared libraries, chosen packages and a `/tmp`.

The root starts empty, and all but `/tmp` is read-only. Python is shown under `/python` without its
site-packages, which may hold or point to the user's own code. There is no `/proc`, through which
one process could read another's memory and open files.
"""

import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from rollbook_core.sandbox.base import MB, SandboxError
from rollbook_core.sandbox.settings import SandboxSettings

PYTHON = "/python/bin/python3"
ENVIRONMENT = {
    "PATH": "/python/bin",
    "HOME": "/tmp",
    "LD_LIBRARY_PATH": "/python/lib",
    "PYTHONPATH": "/packages",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # so that a set of strings has the same order in every run
    # Each thread counts as a process, and each of malloc's arenas as 64 MB.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}


def mount_arguments(settings: SandboxSettings) -> list[str]:
    prefix = Path(sys.base_prefix)
    shown = {PYTHON: Path(sys.executable)}
    shown |= {f"/python/{name}": prefix / name for name in ("lib", sys.platlibdir)}
    shown |= {str(path): path for path in _system_libraries()}
    arguments = []
    for inside, outside in shown.items():
        arguments += [*_folders_above(inside), "--ro-bind", os.path.realpath(outside), inside]
        for packages in outside.glob("python*/*-packages"):
            if not packages.is_symlink() and not packages.parent.is_symlink():
                hidden = f"{inside}/{packages.relative_to(outside)}"
                arguments += ["--tmpfs", hidden, "--remount-ro", hidden]
    for name, path in package_files(settings.packages).items():
        inside = f"/packages/{name}"
        arguments += [*_folders_above(inside), "--ro-bind", str(path), inside]
    arguments += _folders_above("/dev/null")
    for device in ("/dev/null", "/dev/urandom"):
        arguments += ["--dev-bind", device, device]
    arguments += ["--perms", "1777", "--size", str(settings.max_disk_mb * MB), "--tmpfs", "/tmp"]
    arguments += ["--symlink", "/tmp", "/dev/shm"]  # multiprocessing keeps its locks there
    return [*arguments, "--remount-ro", "/", "--chdir", "/tmp"]


def package_files(names: Sequence[str]) -> dict[str, Path]:
    """Return the top-level files and folders of these distributions, and of what they require."""
    found: dict[str, Path] = {}
    waiting, seen = list(names), set(names)
    while waiting:
        name = waiting.pop()
        try:
            distribution = metadata.distribution(name)
        except (metadata.PackageNotFoundError, ValueError):
            if name in names:
                raise SandboxError(
                    f"sandbox.packages: {name!r} is not installed. Install it, or remove it there."
                ) from None
            continue  # it is required only on another platform
        tops = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
        code = {top for top in tops if not top.endswith((".pth", "-info"))}
        if not code or any(top.startswith("__editable__") for top in code):
            raise SandboxError(
                f"sandbox.packages: {name} has no files of its own in site-packages. Install it "
                "with pip, and not as an editable package."
            )
        found |= {top: Path(str(distribution.locate_file(top))) for top in sorted(code)}
        required = (each for each in distribution.requires or () if "extra ==" not in each)
        new = {re.split(r"[^\w.-]", each)[0] for each in required} - seen
        seen |= new
        waiting += new
    return found


def _system_libraries() -> Iterator[Path]:
    """Yield the dynamic loader, and the folder in which it finds libc."""
    debian = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "none")
    folders = [debian, Path("/lib", debian.name)]
    if not debian.is_dir():
        folders = [Path(each) for each in ("/usr/lib64", "/lib64", "/usr/lib", "/lib")]
    folders = [folder for folder in folders if folder.is_dir()]
    yield from folders
    for loader in Path("/").glob("lib*/ld-*.so.?"):
        if loader.parent not in folders and loader.exists():
            yield loader


def _folders_above(path: str) -> list[str]:
    """bubblewrap would make them itself, but for their owner alone."""
    return [part for above in reversed(Path(path).parents[:-1]) for part in ("--dir", str(above))]

"""The tasks of a reasoning-gym generator, drawn once and then read from the user's cache.

They are drawn in another process. Some generators print, reseed NumPy, or never return under
options that they cannot meet. Some walk over sets, so they need a fixed hash seed to give the same
tasks when a run resumes.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

from rollbook_core.cache import cache_folder
from rollbook_core.data.generated.seeds import first_seed
from rollbook_core.data.sources import REASONING_GYM
from rollbook_core.named import require_extra
from rollbook_core.types import Split, Task, derive_seed

COLUMN = "reasoning_gym"  # holds what the generator's scorer needs
SECONDS_FOR_A_TASK = 120
_REVISION = 1  # a change to what is drawn needs a new one, or old copies would stay in use


def gym_tasks(
    name: str, options: Mapping[str, object], split: Split, size: int, seed: int
) -> Iterator[Task]:
    """Raise ValueError if the generator or its options cannot be used."""
    require_extra("reasoning-gym", "it", "reasoning_gym")
    order = {
        "name": name,
        "options": dict(sorted(options.items())),
        "is_held_out": split == "eval",
        "size": size,
        "first_seed": first_seed(split, seed),
    }
    digest = derive_seed(order, version("reasoning-gym"), _REVISION)
    file = cache_folder() / "reasoning-gym" / f"{digest:x}.jsonl"
    try:
        if not file.is_file():
            _write(file, order)
        lines = file.open(encoding="utf-8")
    except OSError as error:
        raise ValueError(
            f"its tasks cannot be kept in {file.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a writable folder"
        ) from None
    with lines:
        for number, line in enumerate(lines, 1):
            entry = json.loads(line)
            origin = {"generator": name, "options": order["options"], "metadata": entry["metadata"]}
            where = f"{REASONING_GYM}{name}, task {number}"
            yield Task(str(number), entry["question"], entry["answer"], {COLUMN: origin}, where)


def _write(file: Path, order: Mapping[str, object]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path if path)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        partial = Path(scratch, "tasks.jsonl").absolute()
        writer = subprocess.run(
            [sys.executable, "-Pm", f"{__package__}.gym_writer", partial, json.dumps(order)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd=scratch,
            env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": paths},
        )
        if writer.returncode == -signal.SIGALRM:
            raise ValueError(
                f"it made no task in {SECONDS_FOR_A_TASK} s. Its options may be impossible to meet"
            )
        if writer.returncode:
            said = writer.stderr.decode(errors="replace").strip().splitlines()
            raise ValueError(said[-1] if said else f"it ended with the code {writer.returncode}")
        partial.replace(file)

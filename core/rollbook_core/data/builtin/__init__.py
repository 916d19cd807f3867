"""The tasks that `builtin:NAME` names, so that the recipes run without a download.

`arithmetic` is computed as it is read. The others have tests, images or video. Each is written once
to the user's cache, in the schema of the data that it stands in for, and is read like any file.
"""

import importlib
import tempfile
from pathlib import Path

from rollbook_core.cache import cache_folder
from rollbook_core.errors import DataError
from rollbook_core.types import Split

# Each has a module of its name, with `write(folder, split)`.
_SUFFIXES = {
    "digits": "jsonl",
    "functions": "jsonl",
    "gui_shift": "jsonl",
    "time_r1": "json",
    "time_r1_format": "json",
    "visual_qa": "yaml",
}
_REVISION = 2  # a change to any of them needs a new one, or old copies would stay in use


def sample_file(name: str, split: Split) -> str:
    if name not in _SUFFIXES:
        known = ", ".join(f"builtin:{each}" for each in ("arithmetic", *_SUFFIXES, "seeds"))
        raise DataError(f"data.{split}: builtin:{name} is unknown. There are {known}.")
    cache = cache_folder()
    folder = cache / f"{name}-{_REVISION}-{split}"
    try:
        if not folder.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                (partial := Path(scratch, name)).mkdir()
                importlib.import_module(f"{__name__}.{name}").write(partial, split)
                partial.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # unless another process has just written it
            raise DataError(
                f"builtin:{name} cannot be written in {cache}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a writable folder."
            ) from None
    return str(folder / f"tasks.{_SUFFIXES[name]}")

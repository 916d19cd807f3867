"""Where Rollbook keeps what it makes itself between runs: tasks, and compiled kernels."""

import os
from pathlib import Path


def cache_folder() -> Path:
    # Unlike pathlib's, this does not raise for a user who has no home.
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "rollbook")

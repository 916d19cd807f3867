"""How the config names sources: lists, patterns and mixtures."""

import glob
import os
import re

from rollbook_core.errors import DataError

_ITEM = re.compile(r"(?:hf:|builtin:)?[^:]+")


def split_list(text: str) -> list[str]:
    """Split a `:`-separated list, unless the whole is a path or a URL."""
    if "://" in text or os.path.exists(os.path.expanduser(text)):
        return [text]
    return _ITEM.findall(text)


def expand(source: str) -> list[str]:
    """Return the files that match a pattern, in order; any other source stands for itself."""
    if "://" in source:
        raise DataError("Tasks are not read from URLs. Download the file, or use hf:OWNER/NAME.")
    path = os.path.expanduser(source)
    if os.path.exists(path) or not re.search(r"[*?]", source):
        return [source]
    if not (matches := sorted(glob.glob(path, recursive=True))):
        raise DataError(f"{source}: there is no such file.")
    return matches


def is_mixture(source: str) -> bool:
    return source.lower().endswith((".yaml", ".yml"))

"""What `data.train` and `data.eval` may name: files, lists, patterns, mixtures and data sets."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rollbook_core.errors import DataError, did_you_mean

HUB = "hf:"
IN_PYTHON = "python:"  # rows that were given to `rollbook.train`
ARITHMETIC = "builtin:arithmetic"
SEEDS = "builtin:seeds"
REASONING_GYM = "reasoning-gym:"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w-]*")
_OPTIONS = r"""\((?:'[^']*'|"[^"]*"|[^'"])*?\)(?=:|\Z)"""  # which may hold a colon
_ITEM = re.compile(
    rf"(?:{REASONING_GYM}|builtin:)[^:(]*{_OPTIONS}|{REASONING_GYM}[^:]*"
    r"|(?:hf:|builtin:|python:)?[^:]+"
)


def split_list(text: str) -> list[str]:
    """Split a `:`-separated list, unless the whole is a path or a URL."""
    if ("://" in text and not is_generated(text)) or os.path.exists(os.path.expanduser(text)):
        return [text]
    return _ITEM.findall(text)


def expand(source: str) -> list[str]:
    """Return the files that match a pattern, in order; any other source stands for itself."""
    if is_generated(source):
        return [source]
    if "://" in source:
        raise DataError("Tasks are not read from URLs. Download the file, or use hf:OWNER/NAME.")
    path = os.path.expanduser(source)
    if os.path.exists(path) or not re.search(r"[*?]", source):
        return [source]
    if not (matches := sorted(glob.glob(path, recursive=True))):
        raise DataError(f"{source}: there is no such file.")
    return matches


def is_generated(source: str) -> bool:
    """Whether it is made from a name and options, and not read from a file."""
    return source.startswith(REASONING_GYM) or source.partition("(")[0] == SEEDS


def is_mixture(source: str) -> bool:
    return source.lower().endswith((".yaml", ".yml"))


def is_dataset(source: str) -> bool:
    """Only the prefix leads to the network, so a mistyped file name never does."""
    return source.startswith(HUB) or os.path.isdir(os.path.expanduser(source))


def existing_file(source: str) -> Path:
    path = os.path.expanduser(source)
    if os.path.isfile(path):
        return Path(path)
    if os.path.exists(path):
        raise DataError(f"{source}: is not a regular file. It is read twice, so save it first.")
    folder, name = os.path.split(path)
    try:
        hint = did_you_mean(name, os.listdir(folder or "."))
    except (OSError, ValueError):
        hint = ""
    if not hint and _HUB_ID.fullmatch(source):
        hint = f" For a Hugging Face data set, write {HUB}{source}."
    raise DataError(f"{source}: there is no such file.{hint}")


@dataclass(frozen=True)
class SourceKind:
    """A kind of source, with the options of `data` that only it reads.

    An option named train_* or eval_* is read only by a source of that split.
    """

    matches: Callable[[str], bool]
    options: tuple[str, ...]
    condition: str  # completes "has no effect unless"


SOURCE_KINDS = (
    SourceKind(
        lambda source: source != ARITHMETIC and not is_generated(source),
        (
            *("columns", "choice_answers", "encoding", "skip_bad_rows", "check_media"),
            *("image_folders", "video_folder", "preprocessed_data_path", "prompt_type"),
        ),
        "tasks come from files",
    ),
    SourceKind(is_mixture, ("sampling_seed",), "{split} is a mixture YAML"),
    SourceKind(
        is_dataset,
        ("hf_config", "hf_revision", "train_split", "eval_split"),
        "{split} is a Hugging Face data set (hf:...)",
    ),
)

"""Reading rows from files and data sets, with no regard to what their columns mean.

Every format yields `(where, row)`, in which `where` names the file and the line. Values have
JSON's types in any format, and rows stream. A row that cannot be read is yielded as a
BadRowError, so that the caller can skip it and go on.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from rollbook_core.data.formats import json_rows, table
from rollbook_core.data.formats.arrow import (
    DatasetSelection,
    open_dataset,
    read_arrow,
    read_parquet,
)
from rollbook_core.data.formats.text import BLANK, TextFile, undecodable
from rollbook_core.data.names import KNOWN
from rollbook_core.data.rows import BadRowError, Fields, Rows
from rollbook_core.data.sources import HUB, IN_PYTHON, existing_file, is_dataset
from rollbook_core.errors import DataError

# People add the codec, as in `.parquet.gzip`, though the compression is inside the file.
_PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd|zst|brotli|br|lz4))?$")
_ARROW_SUFFIXES = (".arrow", ".feather", ".ipc")
_LFS_POINTER = b"version https://git-lfs"


def read_rows(
    path: str | os.PathLike[str], *, encoding: str | None = None
) -> Iterator[tuple[str, Fields]]:
    """Stream (where, row) from a file or data set. A bad row raises DataError."""
    for where, row in open_rows(os.fspath(path), encoding=encoding)[1]:
        if isinstance(row, BadRowError):
            raise row.at(where)
        yield where, row


def open_rows(
    source: str,
    *,
    encoding: str | None = None,
    known: Collection[str] = KNOWN,
    selection: DatasetSelection | None = None,
) -> tuple[str, Rows]:
    """Return a source's format, in words, and its rows. `known` names help to find a header."""
    if source.startswith(IN_PYTHON):
        from rollbook_core.data.formats.objects import read_offered

        return "Python objects", read_offered(source)
    location = os.path.expanduser(source.removeprefix(HUB))
    if is_dataset(source):
        if not os.path.isdir(location) and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", location):
            raise DataError(f"{source}: is neither a folder nor a hub id such as hf:openai/gsm8k.")
        split, rows = open_dataset(source, location, selection or DatasetSelection())
        return f"Hugging Face data set ({split})", rows
    path = existing_file(source)
    _refuse_lfs_pointer(source, path)
    if _PARQUET_NAME.search(path.name.lower()):
        return "Parquet", read_parquet(source, path)
    if path.suffix.lower() in _ARROW_SUFFIXES:
        return "Arrow", read_arrow(source, path)
    return _open_text(TextFile(source, path, encoding), known)


def _open_text(file: TextFile, known: Collection[str]) -> tuple[str, Rows]:
    start = file.start(4096).lstrip(BLANK)
    if start.count("\0") > 4 or (start.count("\0") and undecodable(start)):
        raise DataError(
            f"{file.name}: is not text. Name a file after its format (.parquet, .arrow, .gz, .bz2 "
            "or .xz), unpack other archives, and save a workbook's sheet as CSV UTF-8. If it is "
            "UTF-16 without a BOM, set data.encoding to utf-16-le or utf-16-be."
        )
    suffixes = {suffix.lower() for suffix in file.path.suffixes[-2:]}
    has_jsonl_suffix = bool(suffixes & {".jsonl", ".ndjson"})
    if has_jsonl_suffix or ".json" in suffixes or re.match(r"\{|\[\s*[{\]]", start):
        if json_rows.is_json_lines(file, has_jsonl_suffix=has_jsonl_suffix):
            return "JSONL", json_rows.read_lines(file)
        return "JSON", json_rows.read_document(file)
    if (header := table.find_header(file, known)) is None:
        return "CSV", iter(())
    return table.DELIMITERS[header.delimiter], table.read_table(file, header, known)


def _refuse_lfs_pointer(source: str, path: Path) -> None:
    with suppress(OSError), path.open("rb") as stream:  # the format's reader reports those
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise DataError(f"{source}: is a Git LFS pointer, not the data. Run `git lfs pull`.")

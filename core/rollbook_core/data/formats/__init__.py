"""Rows from any supported format, with no reading of what they mean."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from rollbook_core.data.formats import json_rows, table
from rollbook_core.data.formats.arrow import Part, open_dataset, read_arrow, read_parquet
from rollbook_core.data.formats.text import BLANK, TextFile
from rollbook_core.data.names import KNOWN
from rollbook_core.data.rows import BadRowError, Fields, Rows
from rollbook_core.errors import DataError, did_you_mean

HUB = "hf:"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w-]*")
_FOREIGN = {
    b"PK\x03\x04": "is a workbook or a zip archive. Save the sheet as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it, or use gzip",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}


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
    part: Part | None = None,
) -> tuple[str, Rows]:
    """Return a source's format, in words, and its rows. `known` names help to find a header."""
    location = os.path.expanduser(source.removeprefix(HUB))
    if is_dataset(source):
        if not os.path.isdir(location) and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", location):
            raise DataError(f"{source}: is neither a folder nor a hub id such as hf:openai/gsm8k.")
        split, rows = open_dataset(source, location, part or Part())
        return f"Hugging Face data set ({split})", rows
    file = TextFile(source, existing_file(source), encoding)
    head = file.head()
    _refuse_foreign(source, head)
    suffixes = {suffix.lower() for suffix in file.path.suffixes[-2:]}
    if head.startswith(b"PAR1") or file.path.suffix.lower() == ".parquet":
        return "Parquet", read_parquet(source, file.path)
    if head.startswith(b"ARROW1") or file.path.suffix.lower() == ".arrow":
        return "Arrow", read_arrow(source, file.path)
    with file.open() as stream:
        start = stream.read(4096).lstrip(BLANK)
    if start.count("\0") > 4:
        raise DataError(f"{source}: is not JSONL, JSON, CSV, TSV, Parquet or Arrow.")
    as_lines = bool(suffixes & {".jsonl", ".ndjson"})
    looks_json = start.startswith("{") or re.match(r"\[\s*[{\]]", start)
    if as_lines or ".json" in suffixes or looks_json:
        if json_rows.is_json_lines(file, named_so=as_lines):
            return "JSONL", json_rows.read_lines(file)
        return "JSON", json_rows.read_document(file)
    if (header := table.find_header(file, known)) is None:
        return "CSV", iter(())
    return table.DELIMITERS[header.delimiter], table.read_table(file, header, known)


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


def _refuse_foreign(source: str, head: bytes) -> None:
    for magic, problem in _FOREIGN.items():
        if head.startswith(magic):
            raise DataError(f"{source}: {problem}.")

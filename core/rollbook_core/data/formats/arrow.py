"""Parquet files, Arrow files and Hugging Face data sets, which all come as Arrow batches."""

import base64
import importlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any

from rollbook_core.data.formats.features import Decoder, decoded, decoders_of
from rollbook_core.data.rows import BadRowError, Rows
from rollbook_core.errors import DataError, first_line

_TOOL_COLUMNS = {"tool_calls", "function_call", "tools", "functions"}
_BATCH = 256  # small, as rows may hold images


@dataclass(frozen=True)
class Part:
    """Which part of a data set to read: the first of `splits` that it has."""

    splits: tuple[str, ...] = ("train",)
    or_only_split: bool = True
    config: str | None = None
    revision: str | None = None


def read_parquet(name: str, path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(_BATCH, use_threads=False)
            yield from _rows(name, batches, decoders_of(file.schema_arrow))
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise DataError(f"{name}: not a readable Parquet file: {first_line(error)}") from None


def read_arrow(name: str, path: Path) -> Rows:
    """Read Arrow's file format, or the stream format in which `datasets` saves."""
    import pyarrow
    import pyarrow.ipc

    try:
        with pyarrow.memory_map(str(path)) as file:
            opener = pyarrow.ipc.open_file if file.read(6) == b"ARROW1" else pyarrow.ipc.open_stream
            file.seek(0)
            table = opener(file).read_all()
            yield from _rows(name, table.to_batches(_BATCH), decoders_of(table.schema))
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise DataError(f"{name}: not a readable Arrow file: {first_line(error)}") from None


def open_dataset(name: str, location: str, part: Part) -> tuple[str, Rows]:
    """Return the split chosen from a hub data set or a local folder, and its rows."""
    splits = _load(name, location, part)
    chosen = next((split for split in part.splits if split in splits), None)
    if chosen is None and not (part.or_only_split and len(splits) == 1):
        raise DataError(
            f"{name}: has no split named {' or '.join(part.splits)}, only {', '.join(splits)}. "
            "Choose one with data.train_split or data.eval_split."
        )
    chosen = chosen or next(iter(splits))
    dataset = splits[chosen].with_format("arrow")  # so that images stay encoded
    decoders = decoders_of(dataset.data.schema, dataset.features.to_dict())
    return chosen, _rows(f"{name}, {chosen}", dataset.iter(_BATCH), decoders)


def _load(name: str, location: str, part: Part) -> dict[str, Any]:
    try:
        datasets = importlib.import_module("datasets")  # optional, and untyped
    except ImportError:
        raise DataError(
            f"{name}: reading a Hugging Face data set or a folder needs `make setup "
            "EXTRAS=datasets` or `pip install datasets`."
        ) from None
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else even a local folder pings a counter
    saved = any(Path(location, mark).is_file() for mark in ("state.json", "dataset_dict.json"))
    if part.revision and Path(location).is_dir():
        raise DataError(f"data.hf_revision has no effect on a folder ({name}). Remove it.")
    if part.config and saved:
        raise DataError(f"data.hf_config has no effect on a saved data set ({name}). Remove it.")
    try:
        if saved:
            loaded = datasets.load_from_disk(location)
        else:
            loaded = datasets.load_dataset(location, part.config, revision=part.revision)
    except Exception as error:  # the library and the hub client raise from unrelated families
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        hint = " Set data.hf_config." if "Config name is missing" in cause else ""
        raise DataError(f"{name}: cannot load the data set: {cause}{hint}") from error
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}


def _rows(name: str, batches: Iterable[Any], decoders: dict[str, Decoder]) -> Rows:
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        row.pop("__index_level_0__", None)  # pandas's index
        try:
            fields = decoded(decoders, _plain(row))
        except BadRowError as error:
            yield f"{name}, row {number}", error
        else:
            yield f"{name}, row {number}", fields


def _plain(value: Any) -> Any:
    """Return a value as JSON can hold it."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        plain = {key: _plain(item) for key, item in value.items()}
        return plain | {key: _unpadded(plain[key]) for key in plain.keys() & _TOOL_COLUMNS}
    if isinstance(value, list):
        is_map = bool(value) and isinstance(value[0], tuple)
        return {str(k): _plain(v) for k, v in value} if is_map else [_plain(v) for v in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, bytes):
        return _from_bytes(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _unpadded(value: Any) -> Any:
    """Arrow gives each call the arguments of all the others, as nulls that SFT would teach."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    return [_unpadded(item) for item in value] if isinstance(value, list) else value


def _from_bytes(value: bytes) -> str:
    try:
        return value.decode()  # some writers store text without saying that it is text
    except UnicodeDecodeError:
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"

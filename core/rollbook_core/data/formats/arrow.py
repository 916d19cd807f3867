"""Parquet files, Arrow files and Hugging Face data sets, which all come as Arrow batches.

Values are first brought to JSON's types. A column that is declared as JSON, a class label or media
then goes through a decoder of its own. Parquet keeps Hugging Face's features as JSON in its
metadata, so `datasets` is not needed for that.
"""

import base64
import importlib
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date, time, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook_core.data.rows import (
    BadRowError,
    ClassName,
    DeclaredMedia,
    Rows,
    bad_json,
    brief,
    json_constant,
)
from rollbook_core.errors import DataError, first_line
from rollbook_core.parsing import DuplicateKeyError, TooDeepError, load_json

if TYPE_CHECKING:
    import pyarrow

Decoder = Callable[[Any], Any]
_MEDIA = {"Image": "image", "Video": "video", "Audio": "audio", "Pdf": "a document"}
_MEDIA |= dict.fromkeys(("Nifti", "Mesh"), "a 3-D model")
_TOOL_COLUMNS = {"tool_calls", "function_call", "tools", "functions"}
_BATCH_ROWS = 256  # small, as rows may hold images


@dataclass(frozen=True)
class DatasetSelection:
    """Which part of a data set to read: the first of `splits` that it has."""

    splits: tuple[str, ...] = ("train",)
    allow_only_split: bool = True
    config: str | None = None
    revision: str | None = None


def read_parquet(name: str, path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            yield from _rows(name, batches, _column_decoders(file.schema_arrow))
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
            yield from read_table(name, opener(file).read_all())
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise DataError(f"{name}: not a readable Arrow file: {first_line(error)}") from None


def read_table(name: str, table: "pyarrow.Table") -> Rows:
    return _rows(name, table.to_batches(_BATCH_ROWS), _column_decoders(table.schema))


def read_dataset(name: str, dataset: Any) -> Rows:
    dataset = dataset.with_format("arrow")  # so that images stay encoded
    decoders = _column_decoders(dataset.data.schema, dataset.features.to_dict())
    return _rows(name, dataset.iter(_BATCH_ROWS), decoders)


def open_dataset(name: str, location: str, selection: DatasetSelection) -> tuple[str, Rows]:
    """Return the split chosen from a hub data set or a local folder, and its rows."""
    splits = _load_splits(name, location, selection)
    chosen = next((split for split in selection.splits if split in splits), None)
    if chosen is None and not (selection.allow_only_split and len(splits) == 1):
        wanted = " or ".join(selection.splits)
        raise DataError(
            f"{name}: has no split named {wanted}, only {', '.join(splits)}. "
            "Choose one with data.train_split or data.eval_split."
        )
    chosen = chosen or next(iter(splits))
    return chosen, read_dataset(f"{name}, {chosen}", splits[chosen])


def _load_splits(name: str, location: str, selection: DatasetSelection) -> dict[str, Any]:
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
    if selection.revision and Path(location).is_dir():
        raise DataError(f"data.hf_revision has no effect on a folder ({name}). Remove it.")
    if selection.config and saved:
        raise DataError(f"data.hf_config has no effect on a saved data set ({name}). Remove it.")
    try:
        if saved:
            loaded = datasets.load_from_disk(location)
        else:
            loaded = datasets.load_dataset(location, selection.config, revision=selection.revision)
    except Exception as error:  # the library and the hub client raise from unrelated families
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        hint = " Set data.hf_config." if "Config name is missing" in cause else ""
        raise DataError(f"{name}: cannot load the data set: {cause}{hint}") from error
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}


def _rows(
    name: str, batches: "Iterable[pyarrow.RecordBatch]", decoders: dict[str, Decoder]
) -> Rows:
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        row.pop("__index_level_0__", None)  # pandas's index
        try:
            fields = _decode_members(decoders, as_json(row))
        except BadRowError as error:
            yield f"{name}, row {number}", error
        else:
            yield f"{name}, row {number}", fields


def as_json(value: object) -> Any:
    """Return a value as JSON can hold it."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        plain = {key: as_json(item) for key, item in value.items()}
        return plain | {key: _without_nulls(plain[key]) for key in plain.keys() & _TOOL_COLUMNS}
    if isinstance(value, list):
        is_map = bool(value) and isinstance(value[0], tuple)
        return {str(k): as_json(v) for k, v in value} if is_map else [as_json(v) for v in value]
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return value if math.isfinite(value) else str(value)
    if isinstance(value, bytes):
        return _from_bytes(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _without_nulls(value: object) -> Any:
    """Arrow gives each call the arguments of all the others, as nulls that SFT would teach."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _from_bytes(value: bytes) -> str:
    try:
        return value.decode()  # some writers store text without saying that it is text
    except UnicodeDecodeError:
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"


def _column_decoders(schema: "pyarrow.Schema", features: object = None) -> dict[str, Decoder]:
    """Return a decoder for each column that needs one."""
    if features is None:
        try:
            features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        except (KeyError, TypeError, ValueError):
            features = None
    return _member_decoders(list(schema), features, "")


def _member_decoders(
    fields: "list[pyarrow.Field]", features: object, parent: str
) -> dict[str, Decoder]:
    features = features if isinstance(features, dict) else {}
    found = {f.name: _decoder(f.type, features.get(f.name), parent or f.name) for f in fields}
    return {name: decoder for name, decoder in found.items() if decoder}


def _decoder(arrow: "pyarrow.DataType", feature: Any, column: str) -> Decoder | None:
    """The Arrow type leads, as a program that rewrote the file may have kept stale features."""
    from pyarrow import types

    kind = feature.get("_type") if isinstance(feature, dict) else None
    kind = kind if isinstance(kind, str) else None
    is_text = types.is_string(arrow) or types.is_large_string(arrow)
    if getattr(arrow, "extension_name", None) == "arrow.json" or (kind == "Json" and is_text):
        return partial(_decode_json, column)
    if kind == "ClassLabel" and types.is_integer(arrow) and feature.get("names"):
        return partial(_decode_class_label, column, feature["names"])
    if kind in _MEDIA and (types.is_struct(arrow) or is_text):
        return partial(_decode_media, _MEDIA[kind])
    inner = feature.get("feature") if kind else None
    if types.is_struct(arrow):
        # An older `Sequence` of objects is stored as an object of lists.
        if isinstance(inner, dict):
            feature = {name: [each] for name, each in inner.items()}
        members = _member_decoders(list(arrow), feature, column)
        return partial(_decode_members, members) if members else None
    if types.is_list(arrow) or types.is_large_list(arrow) or types.is_fixed_size_list(arrow):
        inner = feature[0] if isinstance(feature, list) and feature else inner
        each = _decoder(arrow.value_type, inner, column)
        return partial(_decode_items, each) if each else None
    return None


def _decode_members(decoders: dict[str, Decoder], members: dict[str, Any]) -> dict[str, Any]:
    for name, decode in decoders.items():
        if members.get(name) is not None:
            members[name] = decode(members[name])
    return members


def _decode_items(decode: Decoder, items: list[object]) -> list[object]:
    return [None if item is None else decode(item) for item in items]


def _decode_json(column: str, text: str) -> object:
    try:
        return load_json(text, parse_constant=json_constant)
    except (DuplicateKeyError, TooDeepError) as error:
        raise bad_json(error) from None
    except ValueError:
        raise BadRowError(f"`{column}` is declared as JSON but is not", brief(text)) from None


def _decode_class_label(column: str, names: list[str], number: int) -> ClassName | None:
    if number == -1:  # Hugging Face's mark for a row with no label
        return None
    if not 0 <= number < len(names):
        raise BadRowError(f"`{column}` is none of its {len(names)} declared classes", str(number))
    name = ClassName(names[number])
    name.number = number
    return name


def _decode_media(kind: str, stored: dict[str, Any] | str) -> DeclaredMedia | None:
    media = DeclaredMedia({"path": stored} if isinstance(stored, str) else stored)
    media.kind = kind
    content = media.get("bytes")
    if content and not content.startswith("data:"):  # its bytes happened to be valid text
        encoded = base64.b64encode(content.encode()).decode()
        media["bytes"] = f"data:application/octet-stream;base64,{encoded}"
    return media if content or media.get("path") else None

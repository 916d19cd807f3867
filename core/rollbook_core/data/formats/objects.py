"""Rows that a Python program holds: a list, a data frame, an Arrow table or a `datasets.Dataset`.

While they are `offered`, a config names them as it would a file, as in `python:train_data`. They
get the JSON types that rows from a file have. Only the driver reads them, as it stores the tasks.
"""

import base64
import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any
from uuid import UUID

from PIL import Image

from rollbook_core.data.formats.arrow import as_json, read_dataset, read_table
from rollbook_core.data.rows import BadRowError, DeclaredMedia, Fields, Rows, brief
from rollbook_core.errors import DataError

_SCALARS = (int, float, bytes, date, time, timedelta, Decimal, UUID, PurePath)
_offered: ContextVar[Mapping[str, Callable[[], Rows]]] = ContextVar("offered")


@contextmanager
def offered(objects: Mapping[str, object]) -> Iterator[None]:
    """Let these be read meanwhile, by their names as sources."""
    token = _offered.set({source: _reader(source, each) for source, each in objects.items()})
    try:
        yield
    finally:
        _offered.reset(token)


def read_offered(source: str) -> Rows:
    if (read := _offered.get({}).get(source)) is None:
        raise DataError(
            f"{source}: these tasks were given in Python, so only that program has them. Run it "
            "again, or name a file."
        )
    return read()


def _reader(source: str, data: Any) -> Callable[[], Rows]:
    """None of these libraries is imported here: whoever made the object has done so."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__}
    if ("datasets", "Dataset") in kinds and data.format["type"] != "custom":  # not a transform
        return partial(read_dataset, source, data)
    if ("pyarrow", "Table") in kinds:
        return partial(read_table, source, data)
    if ("pandas", "DataFrame") in kinds:
        data = _pandas_rows(source, data)
    elif ("polars", "LazyFrame") in kinds:
        data = data.collect().iter_rows(named=True)
    elif ("polars", "DataFrame") in kinds:
        data = data.iter_rows(named=True)
    elif isinstance(data, Mapping) or not isinstance(data, Iterable):
        hint = (
            f" Choose one of {brief(list(data))}." if ("datasets", "DatasetDict") in kinds else ""
        )
        raise DataError(
            f"{source}: is a {type(data).__name__}. Give a list of rows, a data frame or a "
            f"datasets.Dataset.{hint}"
        )
    # Tasks are read several times, and must be the same each time.
    return partial(_unpickled, [_pickled(f"{source}, row {n}", r) for n, r in enumerate(data, 1)])


def _pandas_rows(source: str, frame: Any) -> list[Fields]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    if twice := list(frame.columns[frame.columns.duplicated()]):
        raise DataError(f"{source}: has two columns named {twice[0]}.")
    rows: list[Fields] = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return rows


def _pickled(where: str, row: object) -> tuple[str, bytes]:
    try:
        fields = _plain({"prompt": row} if isinstance(row, str | list) else row, "")
        if not isinstance(fields, dict) or isinstance(fields, DeclaredMedia):
            raise BadRowError("the row is neither a dict nor a prompt", type(row).__name__)
    except BadRowError as error:
        raise error.at(where) from None
    return where, pickle.dumps(fields)


def _unpickled(rows: list[tuple[str, bytes]]) -> Rows:
    return ((where, pickle.loads(row)) for where, row in rows)


def _plain(value: Any, column: str) -> Any:
    if isinstance(value, Enum):
        value = value.value
    if value is None or isinstance(value, str):
        return value and str(value)
    if isinstance(value, Image.Image):
        return _encoded(value)
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    elif hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each, column or str(key)) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, column) for each in value]
    if isinstance(value, set | frozenset):  # whose order varies from one process to the next
        return sorted((_plain(each, column) for each in value), key=repr)
    if value is None or isinstance(value, _SCALARS):
        return as_json(value)
    what = f"`{column}` holds" if column else "the row is"
    raise BadRowError(f"{what} a {type(value).__name__}, which cannot be stored with a task")


def _encoded(image: Image.Image) -> DeclaredMedia:
    from PIL import ImageOps

    upright = ImageOps.exif_transpose(image)
    if upright.mode not in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"):
        upright = upright.convert("RGB")
    upright.save(png := io.BytesIO(), "PNG", compress_level=1)
    return DeclaredMedia(bytes=f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}")

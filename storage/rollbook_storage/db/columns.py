"""Column types and expressions that behave alike on SQLite and Postgres, and names for types."""

import json
import math
import re
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from rollbook_core.redaction import hide

# The types of a query's columns are the database's to know.
DbRow = sa.Row[*tuple[Any, ...]]
Query = sa.Select[*tuple[Any, ...]]
Column = sa.Column[Any]
ColumnType = type[sa.types.TypeEngine[Any]] | sa.types.TypeEngine[Any]
Expression = sa.ColumnElement[Any]
JsonObject = dict[str, Any]  # as a `Json` column holds: a config, a chat request or the like

# SQLite numbers rows by itself only if the key is declared INTEGER.
Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def storable(text: str) -> str:
    """Replace what a text column cannot hold, NUL and half surrogate pairs, with U+FFFD."""
    if text.isascii() and "\0" not in text:
        return text
    return _UNSTORABLE.sub("\ufffd", text)


class Text(sa.TypeDecorator[str]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else storable(value)


class ErrorText(Text):
    """What went wrong, in words that users' code or a server chose, and that may quote a key."""

    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else storable(hide(value))


class Json(sa.TypeDecorator[Any]):
    """JSON in a text column. Postgres's own JSON types refuse some strings and numbers."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: object, dialect: sa.Dialect) -> str | None:
        if value is None:
            return None
        return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> object:
        return None if value is None else json.loads(value)


class Number(sa.TypeDecorator[float]):
    """A float, or NULL for NaN and the infinities, which would poison every average."""

    impl = sa.Double
    cache_ok = True

    def process_bind_param(self, value: float | None, dialect: sa.Dialect) -> float | None:
        return float(value) if value is not None and math.isfinite(value) else None


class Now(FunctionElement[float]):
    """Seconds since 1970 by the database's clock, so that nodes' clocks need not agree."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "postgresql")
def _postgres_now(*_: object, **__: object) -> str:
    return "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"


@compiles(Now, "sqlite")
def _sqlite_now(*_: object, **__: object) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"

"""Many rows in one statement on Postgres, where a statement for each costs more than its row."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import sqlalchemy as sa
from sqlalchemy import Connection
from sqlalchemy.dialects import postgresql

from rollbook_storage.db.columns import Column

if TYPE_CHECKING:
    import psycopg

T = TypeVar("T")
Values = Sequence[object]  # of one row, in the order of the columns


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Cut items into lists, as a statement takes only so many parameters."""
    stream = iter(items)
    while batch := list(islice(stream, size)):
        yield batch


def psycopg_connection(db: Connection) -> "psycopg.Connection":
    """Return the driver's connection under a Postgres transaction, as for COPY."""
    driver: psycopg.Connection | None = db.connection.driver_connection
    assert driver is not None
    return driver


def insert_rows(db: Connection, columns: Sequence[Column], rows: Iterable[Values]) -> None:
    """Insert rows into the columns' table. Columns that are left out get no Python default."""
    table = columns[0].table
    if not (rows := list(rows)):
        return
    if db.dialect.name != "postgresql":
        db.execute(table.insert(), _by_name([column.name for column in columns], rows))
        return
    command = f"COPY {table.name} ({', '.join(_names(db, columns))}) FROM STDIN (FORMAT BINARY)"
    with psycopg_connection(db).cursor() as cursor, cursor.copy(command) as copy:
        copy.set_types([_type_name(column) for column in columns])
        for row in zip(*_by_column(db, columns, rows), strict=True):
            copy.write_row(row)


def insert_numbered(db: Connection, columns: Sequence[Column], rows: Sequence[Values]) -> list[int]:
    """Insert rows likewise, and return their ids, which rise."""
    table = columns[0].table
    if db.dialect.name != "postgresql":
        insert = table.insert().returning(table.c.id, sort_by_parameter_order=True)
        return list(db.scalars(insert, _by_name([column.name for column in columns], rows)))
    sequence = f"(SELECT pg_get_serial_sequence('{table.name}', 'id')::regclass)"
    numbering = f"SELECT nextval({sequence}) FROM generate_series(1, %s::integer)"
    ids: list[int] = sorted(db.exec_driver_sql(numbering, (len(rows),)).scalars())
    insert_rows(db, [table.c.id, *columns], ((i, *row) for i, row in zip(ids, rows, strict=True)))
    return ids


def update_rows(db: Connection, columns: Sequence[Column], rows: Sequence[Values]) -> None:
    """Set these columns. A row is an id, and then a value for each."""
    table = columns[0].table
    if not rows:
        return
    if db.dialect.name != "postgresql":
        update = table.update().where(table.c.id == sa.bindparam("row"))
        db.execute(update, _by_name(["row", *(column.name for column in columns)], rows))
        return
    names, with_id = _names(db, columns), [table.c.id, *columns]
    db.exec_driver_sql(
        f"UPDATE {table.name} SET {_set(names, 'fresh')} FROM {_unnest(with_id)} "
        f"AS fresh (id, {', '.join(names)}) WHERE {table.name}.id = fresh.id",
        tuple(_by_column(db, with_id, rows)),
    )


def upsert_rows(db: Connection, columns: Sequence[Column], rows: Sequence[Values]) -> None:
    """Insert rows, each in place of any that has its primary key, which `columns` begin with."""
    table, names = columns[0].table, _names(db, columns)
    keys = len(table.primary_key)
    # Postgres refuses to write a row twice in one statement.
    if not (rows := list({tuple(row[:keys]): row for row in rows}.values())):
        return
    arrays = _by_column(db, columns, rows)
    insert = f"INSERT INTO {table.name} ({', '.join(names)})"
    update = (
        f"ON CONFLICT ({', '.join(names[:keys])}) DO UPDATE SET {_set(names[keys:], 'excluded')}"
    )
    if db.dialect.name == "postgresql":
        db.exec_driver_sql(f"{insert} SELECT * FROM {_unnest(columns)} {update}", tuple(arrays))
    else:
        marks = ", ".join("?" * len(names))
        db.exec_driver_sql(f"{insert} VALUES ({marks}) {update}", list(zip(*arrays, strict=True)))


def select_binary(db: Connection, query: str, ids: Sequence[int]) -> Iterable[Sequence[Any]]:
    """Run a query whose `{among}` tests for these ids. As text, bytes would be sent in hex."""
    if db.dialect.name != "postgresql":
        marks = ", ".join("?" * len(ids))
        return db.exec_driver_sql(query.format(among=f"IN ({marks})"), tuple(ids))
    with psycopg_connection(db).cursor(binary=True) as cursor:
        return cursor.execute(query.format(among="= ANY (%b::bigint[])"), [ids]).fetchall()


def _by_name(names: Sequence[str], rows: Iterable[Values]) -> list[dict[str, object]]:
    return [dict(zip(names, row, strict=True)) for row in rows]


def _by_column(
    db: Connection, columns: Sequence[Column], rows: Iterable[Values]
) -> list[list[object]]:
    """Return each column's values, as its type would have them stored."""
    return [
        [column.type.process_bind_param(value, db.dialect) for value in values]
        if isinstance(column.type, sa.TypeDecorator)
        else list(values)
        for column, values in zip(columns, zip(*rows, strict=True), strict=True)
    ]


def _set(names: Sequence[str], source: str) -> str:
    return ", ".join(f"{name} = {source}.{name}" for name in names)


def _unnest(columns: Sequence[Column]) -> str:
    return f"unnest({', '.join(f'%b::{_type_name(column)}[]' for column in columns)})"


def _names(db: Connection, columns: Sequence[Column]) -> list[str]:
    return [db.dialect.identifier_preparer.quote(column.name) for column in columns]


@cache
def _type_name(column: Column) -> str:
    return column.type.compile(postgresql.dialect()).lower()

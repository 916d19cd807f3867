"""Many rows in one statement on Postgres, where a statement for each costs more than its row."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection
from sqlalchemy.dialects import postgresql

Values = Sequence[Any]  # of one row, in the order of the columns


def insert_rows(db: Connection, columns: Sequence[sa.Column[Any]], rows: Iterable[Values]) -> None:
    """Insert rows into the columns' table. Columns that are left out get no Python default."""
    table = columns[0].table
    if not (rows := list(rows)):
        return
    if db.dialect.name != "postgresql":
        db.execute(table.insert(), _by_name([column.name for column in columns], rows))
        return
    cursor: Any = db.connection.cursor()
    command = f"COPY {table.name} ({', '.join(_names(db, columns))}) FROM STDIN (FORMAT BINARY)"
    with cursor, cursor.copy(command) as copy:
        copy.set_types([_type_name(column) for column in columns])
        for row in zip(*_by_column(db, columns, rows), strict=True):
            copy.write_row(row)


def insert_numbered(
    db: Connection, columns: Sequence[sa.Column[Any]], rows: Sequence[Values]
) -> list[int]:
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


def update_rows(db: Connection, columns: Sequence[sa.Column[Any]], rows: Sequence[Values]) -> None:
    """Set these columns. A row is an id, and then a value for each."""
    table = columns[0].table
    if not rows:
        return
    if db.dialect.name != "postgresql":
        update = table.update().where(table.c.id == sa.bindparam("row"))
        db.execute(update, _by_name(["row", *(column.name for column in columns)], rows))
        return
    names, given = _names(db, columns), [table.c.id, *columns]
    db.exec_driver_sql(
        f"UPDATE {table.name} SET {_set(names, 'fresh')} FROM {_unnest(given)} "
        f"AS fresh (id, {', '.join(names)}) WHERE {table.name}.id = fresh.id",
        tuple(_by_column(db, given, rows)),
    )


def upsert_rows(db: Connection, columns: Sequence[sa.Column[Any]], rows: Sequence[Values]) -> None:
    """Insert rows, each in place of any that has its primary key, which `columns` begin with."""
    table, names = columns[0].table, _names(db, columns)
    keys = len(table.primary_key)
    # Postgres refuses to write a row twice in one statement.
    if not (rows := list({tuple(row[:keys]): row for row in rows}.values())):
        return
    values: Any = tuple(_by_column(db, columns, rows))
    if db.dialect.name == "postgresql":
        source = f"SELECT * FROM {_unnest(columns)}"
    else:
        source, values = f"VALUES ({', '.join('?' * len(names))})", list(zip(*values, strict=True))
    db.exec_driver_sql(
        f"INSERT INTO {table.name} ({', '.join(names)}) {source} "
        f"ON CONFLICT ({', '.join(names[:keys])}) DO UPDATE SET {_set(names[keys:], 'excluded')}",
        values,
    )


def select_binary(db: Connection, query: str, ids: Sequence[int]) -> Iterable[Values]:
    """Run a query whose `{among}` tests for these ids. As text, bytes would be sent in hex."""
    if db.dialect.name != "postgresql":
        marks = ", ".join("?" * len(ids))
        return db.exec_driver_sql(query.format(among=f"IN ({marks})"), tuple(ids))
    cursor: Any = db.connection.cursor(binary=True)
    with cursor:
        return list(cursor.execute(query.format(among="= ANY (%b::bigint[])"), [ids]).fetchall())


def _by_name(names: Sequence[str], rows: Iterable[Values]) -> list[dict[str, Any]]:
    return [dict(zip(names, row, strict=True)) for row in rows]


def _by_column(
    db: Connection, columns: Sequence[sa.Column[Any]], rows: Iterable[Values]
) -> list[list[Any]]:
    """Return each column's values, as its type would have them stored."""
    return [
        [column.type.process_bind_param(value, db.dialect) for value in values]
        if isinstance(column.type, sa.TypeDecorator)
        else list(values)
        for column, values in zip(columns, zip(*rows, strict=True), strict=True)
    ]


def _set(names: Sequence[str], source: str) -> str:
    return ", ".join(f"{name} = {source}.{name}" for name in names)


def _unnest(columns: Sequence[sa.Column[Any]]) -> str:
    return f"unnest({', '.join(f'%b::{_type_name(column)}[]' for column in columns)})"


def _names(db: Connection, columns: Sequence[sa.Column[Any]]) -> list[str]:
    return [db.dialect.identifier_preparer.quote(column.name) for column in columns]


@cache
def _type_name(column: sa.Column[Any]) -> str:
    return column.type.compile(postgresql.dialect()).lower()

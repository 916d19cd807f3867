"""Running a user's SQL so that it cannot change anything.

The database enforces that, and the text is never parsed here. SQLite gets an authorizer that allows
only reads, and Postgres a cursor in a read-only transaction.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from rollbook_core.errors import ConfigError, first_line
from rollbook_storage.db.connection import Database, driver_of

Rows = Iterator[tuple[Any, ...]]
_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_HINT = "Queries are single read-only statements."


@contextmanager
def read_only_query(database: Database, query: str) -> Iterator[tuple[list[str], Rows]]:
    """Yield the column names and a stream of rows."""
    connection = database.connect_directly()
    driver = driver_of(connection)
    try:
        if database.is_embedded:
            driver.execute("PRAGMA query_only = ON")
            driver.set_authorizer(_authorise)
            cursor = driver.cursor()
        else:
            driver.autocommit, driver.read_only = False, True
            cursor = driver.cursor("rollbook_query")  # which streams, and takes exactly one SELECT
        with closing(cursor):
            cursor.execute(query)
            yield [column[0] for column in cursor.description or ()], iter(cursor)
    except driver.Error as error:
        raise ConfigError(f"The query failed: {first_line(error).rstrip('.')}. {_HINT}") from None
    finally:
        connection.invalidate()


def _authorise(action: int, name: str | None, *_: object) -> int:
    # Table-valued functions such as json_each ask to update the schema table, but never do.
    harmless = action in _READING or (action == sqlite3.SQLITE_UPDATE and name == "sqlite_master")
    describes = action == sqlite3.SQLITE_PRAGMA and name == "table_info"
    return sqlite3.SQLITE_OK if harmless or describes else sqlite3.SQLITE_DENY

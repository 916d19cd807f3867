"""The process in which a user's SQL condition runs. See `conditions`.

It is started as a script with a file's name and a time limit, and imports only the standard
library. Each request is a statement and either the rows to run it with, or None for a user's query.
"""

import pickle
import signal
import sqlite3
import sys
from typing import Any

_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_PRAGMAS = (
    *("journal_mode = OFF", "synchronous = OFF", "cache_size = -65536"),
    *("temp_store = MEMORY", f"hard_heap_limit = {1 << 30}"),
)


def _query(db: sqlite3.Connection, statement: str) -> tuple[list[Any], set[str]]:
    """Return the first column, and the names of the columns that were read."""
    read = set()

    def authorise(action: int, name: str | None, column: str | None, *_: object) -> int:
        if action == sqlite3.SQLITE_READ and column:
            read.add(column)
        # Table-valued functions such as json_each ask to update the schema table, but never do.
        pretends = action == sqlite3.SQLITE_UPDATE and name == "sqlite_master"
        return sqlite3.SQLITE_OK if action in _READING or pretends else sqlite3.SQLITE_DENY

    db.set_authorizer(authorise)
    try:
        return [row[0] for row in db.execute(statement)], read
    finally:
        db.set_authorizer(None)


def main(path: str, seconds: float) -> None:
    # The signal ends the process even within one SQL function, and even if its parent is gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    db = sqlite3.connect(path)
    for pragma in _PRAGMAS:
        db.execute(f"PRAGMA {pragma}")
    while True:
        try:
            statement, rows = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        if rows is not None:
            db.executemany(statement, rows) if rows else db.execute(statement)
            continue
        try:
            reply: object = _query(db, statement)
        except MemoryError:
            reply = "it needs too much memory"
        except (sqlite3.Error, ValueError) as error:
            reply = str(error)
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))

"""Finding the trajectories that meet a user's SQL condition, which the store never gets to see.

A condition may come from anyone with the read token, and Postgres cannot confine one: its functions
read files, end sessions and lift time limits. So the run's rows of a few views are copied into a
SQLite database in another process, and the condition runs there. It can read nothing else, it means
the same on both databases, and its time and memory are bounded.
"""

import pickle
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.errors import DataError, StoreError, did_you_mean
from rollbook_storage.db.columns import Query
from rollbook_storage.store import Run

# The REST API shows every column of these.
VIEWS = ("trajectories", "tasks", "scores", "turns", "tool_calls")
_KEYS = {"trajectory_id", "group_id", "task_id"}
_ROWS_AT_ONCE = 2000
_SCRIPT = Path(__file__).with_name("condition_process.py")


class TimeLimit:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds

    def check(self) -> float:
        """Return the seconds that are left, if any are."""
        if (left := self._end - time.monotonic()) <= 0:
            raise DataError(
                f"The search did not end within {self._seconds:g} s. Simplify it, or allow more "
                "time with --seconds on the command line."
            )
        return left


def meeting(db: Connection, run: Run, condition: str, limit: TimeLimit) -> set[int]:
    """Return the ids of the run's trajectories for which the condition holds."""
    columns = {view: _columns(db, view) for view in VIEWS}
    query = f"SELECT trajectory_id FROM trajectories WHERE ({condition}\n)"
    words = set(re.findall(r"\w+", condition.lower()))
    with _scratch_database(limit, columns) as scratch:
        # Only a single expression is valid both with and without the brackets.
        scratch.query(f"EXPLAIN SELECT 1 FROM trajectories WHERE {condition}")
        _, read = scratch.query(query)
        # SQLite does not report the columns that USING or NATURAL compare.
        named = words.union(*columns.values()) if "natural" in words else words
        needed = {
            view: [name for name in names if name in read | named] or ["run"]
            for view, names in columns.items()
        }
        if "select" in words:  # a subquery may read any of the run's rows
            for view in (each for each in VIEWS if each in {"trajectories", *words}):
                for rows in _rows(db, run, view, needed[view]):
                    scratch.insert(view, needed[view], rows)
                for key in named & _KEYS & set(columns[view]):
                    scratch.execute(f"CREATE INDEX {view}_{key} ON {view} ({key})")
            return set(scratch.query(query)[0])
        found = set()
        for rows in _rows(db, run, "trajectories", needed["trajectories"]):
            scratch.insert("trajectories", needed["trajectories"], rows)
            found.update(scratch.query(query)[0])
            scratch.execute("DELETE FROM trajectories")
        return found


def _columns(db: Connection, view: str) -> list[str]:
    with db.exec_driver_sql(f"SELECT * FROM {view} WHERE 1 = 0") as result:
        return list(result.keys())


def _rows(db: Connection, run: Run, view: str, names: list[str]) -> Iterator[list[tuple[Any, ...]]]:
    query: Query = sa.select(*map(sa.column, names)).select_from(sa.table(view))
    query = query.where(sa.column("run") == run.name).execution_options(yield_per=_ROWS_AT_ONCE)
    with db.execute(query) as result:
        for rows in result.partitions():
            yield list(map(tuple, rows))


class _Scratch:
    """The parent's end of the pipes to `condition_process`."""

    def __init__(self, process: subprocess.Popen[bytes], columns: dict[str, list[str]]) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._requests, self._replies = process.stdin, process.stdout
        self._known = {name for names in columns.values() for name in names}
        for view, names in columns.items():
            self.execute(f"CREATE TABLE {view} ({_quoted(names)})")

    def execute(self, statement: str, rows: Sequence[Sequence[object]] | None = ()) -> None:
        pickle.dump((statement, rows), self._requests)
        self._requests.flush()

    def insert(self, view: str, names: list[str], rows: Sequence[Sequence[object]]) -> None:
        marks = ", ".join("?" * len(names))
        self.execute(f"INSERT INTO {view} ({_quoted(names)}) VALUES ({marks})", rows)

    def query(self, statement: str) -> tuple[list[int], set[str]]:
        self.execute(statement, None)
        reply: str | tuple[list[int], set[str]] = pickle.load(self._replies)
        if not isinstance(reply, str):
            return reply
        name = reply.removeprefix("no such column: ")
        hint = did_you_mean(name, self._known - {name}) or (
            " It is one expression in SQLite's dialect, over the columns of `trajectories`. "
            f"Subqueries may read {', '.join(VIEWS)}."
        )
        raise DataError(f"The condition failed: {reply.rstrip('.')}.{hint}")


@contextmanager
def _scratch_database(limit: TimeLimit, columns: dict[str, list[str]]) -> Iterator[_Scratch]:
    with TemporaryDirectory(prefix="rollbook-") as folder:
        command = [sys.executable, "-I", "-S", str(_SCRIPT), f"{folder}/rows", str(limit.check())]
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches only the parent.
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        try:
            yield _Scratch(process, columns)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            limit.check()
            raise StoreError(
                f"The condition's process ended. Is the disk of {folder} full?"
            ) from None
        finally:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass  # closes the pipes
            process.wait()


def _quoted(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)

"""Run one read-only query. docs/reference/sql.md describes the views."""

import argparse
import json
import math
from decimal import Decimal

from rollbook.cli.options import add_store_arguments, open_store
from rollbook.output.terminal import table
from rollbook_storage.queries.user_sql import read_only_query


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser, one_run=False)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each row")
    parser.add_argument("query", metavar="QUERY")


def run(arguments: argparse.Namespace) -> int:
    with (
        open_store(arguments) as store,
        read_only_query(store.database, arguments.query) as (columns, rows),
    ):
        plain = ([_plain(value) for value in row] for row in rows)
        if arguments.json:
            names = _distinct(columns)
            for row in plain:
                print(json.dumps(dict(zip(names, row, strict=True)), default=str))
        else:
            print(table(columns, plain))
    return 0


def _plain(value: object) -> object:
    """Make Postgres's exact numbers and binary values look as SQLite's do."""
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else _plain(float(value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.hex() if isinstance(value, bytes | memoryview) else value


def _distinct(columns: list[str]) -> list[str]:
    """Number repeated names, as a JSON object would keep only the last of them."""
    repeats = [columns[:place].count(name) for place, name in enumerate(columns)]
    return [f"{name}_{n + 1}" if n else name for name, n in zip(columns, repeats, strict=True)]

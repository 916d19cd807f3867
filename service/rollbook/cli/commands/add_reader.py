"""Make a Postgres role that can read the views and nothing else, or bring it up to date.

Its password is taken from $ROLLBOOK_READER_PASSWORD.
"""

import argparse
import os
from pathlib import Path

from rollbook_core.errors import ConfigError
from rollbook_storage.db.read_role import grant_reading
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("role", metavar="ROLE", help="as in rollbook_reader")
    parser.add_argument("--url", help="the owner's database URL (default: $ROLLBOOK_DATABASE_URL)")


def run(arguments: argparse.Namespace) -> int:
    if not (url := arguments.url or os.environ.get("ROLLBOOK_DATABASE_URL")):
        raise ConfigError("Say which Postgres database, with --url or $ROLLBOOK_DATABASE_URL.")
    if not (password := os.environ.get("ROLLBOOK_READER_PASSWORD")):
        raise ConfigError(
            "Set $ROLLBOOK_READER_PASSWORD to the role's password. It has no default."
        )
    # A service's roles are made before its first run.
    with Store(StoreSettings(database_url=url), Path(), create=url.startswith("postgres")) as store:
        views = grant_reading(store.database, arguments.role, password)
    print(f"{arguments.role} can read {', '.join(views)}.")
    return 0

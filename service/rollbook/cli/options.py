"""Arguments that several commands share."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollbook.runs import WARM_START_SUFFIX, main_run_names
from rollbook_core.errors import ConfigError
from rollbook_storage.db.connection import EMBEDDED_FILE
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a bundled config's name")
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="as in learner.max_steps=10"
    )


def add_store_arguments(parser: argparse.ArgumentParser, *, one_run: bool = True) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--dir", type=Path, help="a run's folder (default: the only one in ./runs)")
    where.add_argument("--url", help="a database URL (default: $ROLLBOOK_DATABASE_URL)")
    if one_run:
        parser.add_argument("--run", help="the run's name, if the store holds several")


def store_place(arguments: argparse.Namespace) -> tuple[str | None, Path]:
    """Return the database's URL, if it is not the embedded one, and the run's folder."""
    url = arguments.url or (None if arguments.dir else os.environ.get("ROLLBOOK_DATABASE_URL"))
    folder = arguments.dir or (Path() if url else _only_run_folder(getattr(arguments, "run", None)))
    return url or None, folder.expanduser().absolute()


def open_store(arguments: argparse.Namespace) -> Store:
    url, folder = store_place(arguments)
    return Store(StoreSettings(database_url=url), folder)


@contextmanager
def open_run(arguments: argparse.Namespace) -> Iterator[Run]:
    with open_store(arguments) as store:
        names = [arguments.run] if arguments.run else main_run_names(store)
        if len(names) != 1:
            raise ConfigError(f"Choose a run with --run. The store holds: {', '.join(names)}.")
        yield store.run(names[0])


def _only_run_folder(name: str | None) -> Path:
    folders = sorted(path.parent for path in Path("runs").glob(f"*/{EMBEDDED_FILE}"))
    chosen = [each for each in folders if name in (None, each.name, each.name + WARM_START_SUFFIX)]
    if len(chosen) == 1:
        return chosen[0]
    found = f" There are {', '.join(map(str, folders))}." if folders else ""
    raise ConfigError(f"Say which store to open, with --dir DIR or --url URL.{found}")
